"""What we keep on disk: traces, runs and records, their formats, and files that are safe to write."""
