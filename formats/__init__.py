"""What is stored: each file as typed records, for its writer and its readers."""
