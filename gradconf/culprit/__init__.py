"""After a failure: what inside the function is to blame."""
