"""One file for each dashboard."""

from shardscope_dashboards.generator.boards.credentials import credentials
from shardscope_dashboards.generator.boards.fleet import fleet
from shardscope_dashboards.generator.boards.overview import overview
from shardscope_dashboards.generator.boards.pipeline import pipeline
from shardscope_dashboards.generator.boards.ranks import ranks
from shardscope_dashboards.generator.boards.storage import storage

BOARDS = {board.__name__: board for board in (fleet, overview, pipeline, ranks, storage, credentials)}
