"""The cuda back end beside its peers, on models with random weights."""
