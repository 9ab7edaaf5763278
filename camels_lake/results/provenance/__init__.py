"""The record of where a result came from, in a form that is safe to publish."""
