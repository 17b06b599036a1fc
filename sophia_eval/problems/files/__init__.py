"""Reading the files that users bring: their formats, and which column plays which role."""
