"""The thermal state, ionisation and star formation of the gas in a whole box."""
