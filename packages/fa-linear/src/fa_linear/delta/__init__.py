"""The gated delta rule over whole sequences."""
