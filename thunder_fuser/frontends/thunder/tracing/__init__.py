"""What Thunder records when the user calls a torch function, where by itself it would differ from eager."""
