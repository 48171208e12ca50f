"""Every use that the backend makes of torch's private names. A new release of torch can break it only here."""
