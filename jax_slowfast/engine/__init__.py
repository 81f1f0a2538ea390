"""The host's side: encoding, scheduling, planning memory and detokenizing."""
