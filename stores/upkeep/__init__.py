"""The commands that look after a store: status, verify, compact and remove."""
