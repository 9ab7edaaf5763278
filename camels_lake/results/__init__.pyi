from .provenance_attributes import derived_from as derived_from
from .result import Result as Result
from .statistics.decorator import statistic as statistic
from .statistics.statistic import SelectionContext as SelectionContext
from .statistics.statistic import Statistic as Statistic
from .statistics.statistic import Term as Term
from .statistics.statistic import check_has_twin as check_has_twin
