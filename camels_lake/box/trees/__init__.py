"""Follow objects through the merger trees of SubLink and Consistent-Trees."""
