from .columns import find_columns as find_columns
from .dataset import Dataset as Dataset
from .dataset import read_dataset as read_dataset
from .table import BLOCK_BYTES as BLOCK_BYTES
from .table import Block as Block
from .table import Table as Table
