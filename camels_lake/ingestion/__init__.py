"""From the release to a lake: plan, convert, publish, verify."""
