from .bound import Scope as Scope
from .declaration import Statistic as Statistic
from .declaration import statistic as statistic
from .result import Result as Result
