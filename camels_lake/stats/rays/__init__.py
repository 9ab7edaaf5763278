"""Statistics along rays through the gas of a box."""
