"""`check`: one kernel against its plain reference, with a band for each element."""
