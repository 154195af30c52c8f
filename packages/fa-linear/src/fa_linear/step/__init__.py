"""The decode step of the gated delta rule."""
