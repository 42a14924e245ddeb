"""The trained policies that ship with the package. docs/policies.md has their scores."""
