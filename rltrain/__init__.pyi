from .config.fields import setting as setting
from .episodes.columnar import Episodes as Episodes
from .episodes.multi_agent import MultiAgentEpisode as MultiAgentEpisode
from .episodes.single_agent import SingleAgentEpisode as SingleAgentEpisode
from .errors import UserError as UserError
from .views import BatchSpec as BatchSpec
from .views import View as View
