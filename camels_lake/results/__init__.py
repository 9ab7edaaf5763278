"""Results of statistics: their keys, the code behind them, the cache and those that are kept."""
