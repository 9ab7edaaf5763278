from .result import Result as Result
from .statistics.decorator import Statistic as Statistic
from .statistics.decorator import statistic as statistic
from .statistics.statistic import SelectionContext as SelectionContext
