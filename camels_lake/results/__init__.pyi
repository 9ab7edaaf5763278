from .provenance.attributes import derived_from as derived_from
from .result import Result as Result
from .statistics.decorator import statistic as statistic
from .statistics.statistic import SelectionContext as SelectionContext
from .statistics.statistic import Statistic as Statistic
