from .multiple_sclerosis import fetch_ms_tracts as fetch_ms_tracts
from .series import fetch_graz_pm10 as fetch_graz_pm10
from .series import fetch_spanish_electricity as fetch_spanish_electricity
from .surfaces import fetch_hippocampus as fetch_hippocampus
from .surfaces import fetch_thalamus as fetch_thalamus
from .surfaces import load_hippocampus_template as load_hippocampus_template
from .tracts import load_als_tracts as load_als_tracts
from .tracts import load_lifespan_tracts as load_lifespan_tracts
