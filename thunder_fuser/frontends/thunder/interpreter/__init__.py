"""Has Thunder's interpreter run Python as Python does, and says so where it cannot."""
