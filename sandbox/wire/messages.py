"""Every message between host, supervisor and interpreter. Each subject has its file in `subjects/`."""

# ruff: noqa: F403
from .subjects.base import *
from .subjects.calls import *
from .subjects.files import *
from .subjects.jobs import *
from .subjects.questions import *
from .subjects.saving import *
from .subjects.standbys import *
from .subjects.starting import *
from .subjects.streams import *
from .subjects.usage import *

VERSION = 5  # a change that an older peer would misread needs a new one
