"""The institution's rules, and the decisions that they give."""
