"""Steps that leave no trace, and the search for a batch size that is built on them."""
