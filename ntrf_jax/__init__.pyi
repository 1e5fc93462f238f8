from .bounds.ntk import NtkBound as NtkBound
from .bounds.ntk import ntk_bound as ntk_bound
from .bounds.ntrf import NtrfBound as NtrfBound
from .bounds.ntrf import ntrf_bound as ntrf_bound
from .data.dataset import Dataset as Dataset
from .data.preprocessing import binary_labels as binary_labels
from .data.preprocessing import flip_labels as flip_labels
from .data.preprocessing import normalize_rows as normalize_rows
from .data.sources import load_dataset as load_dataset
from .data.tasks import Task as Task
from .data.tasks import binary_task as binary_task
from .kernels.adapter import load_neural_tangents as load_neural_tangents
from .kernels.analytic import analytic_nngp as analytic_nngp
from .kernels.analytic import analytic_ntk as analytic_ntk
from .kernels.empirical import empirical_ntk as empirical_ntk
from .kernels.empirical import layer_ntks as layer_ntks
from .losses import error_rate as error_rate
from .losses import logistic_loss as logistic_loss
from .network import LayerFactors as LayerFactors
from .network import forward as forward
from .network import init_params as init_params
from .network import layer_factors as layer_factors
from .ntrf import ntrf_forward as ntrf_forward
from .ntrf import project as project

__version__: str
