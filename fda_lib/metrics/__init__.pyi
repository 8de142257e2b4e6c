from .curves import band_width as band_width
from .curves import coverage as coverage
from .curves import covered as covered
from .curves import prediction_error as prediction_error
from .curves import rmise as rmise
from .probability import brier_score as brier_score
from .probability import cross_entropy as cross_entropy
from .regions import region_means as region_means
