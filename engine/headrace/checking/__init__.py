"""`headrace check`: runs a checkpoint in Headrace and in its own library, and compares the answers."""
