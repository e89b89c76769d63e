import itertools
import json
import re

import pytest

from shardscope_dashboards import DASHBOARDS, RULES
from shardscope_telemetry import catalogue
from tests.dashboards.grafana import BOARDS, filled, panels, queries, query_of
from tests.dashboards.simulation import MINUTE, Rank, gives, promtool_test
from tests.support import run_python


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # Grafana 12 provisions the first schema
def test_the_committed_files_are_what_the_generator_writes():
    from shardscope_dashboards.generator.files import generated

    files = generated()
    stale = [path.name for path, text in files.items() if not path.exists() or path.read_text() != text]
    assert not stale, "Run: python -m shardscope_dashboards.generator"
    assert set(DASHBOARDS.iterdir()) <= set(files)


def test_every_metric_in_the_catalogue_has_a_panel():
    used = {name for *_, query in queries() for name in re.findall(r"shardscope_\w+", query)}
    assert {re.sub("_(bucket|sum|count)$", "", name) for name in used} == set(catalogue.METRICS)


@pytest.mark.parametrize("board", ["overview", "storage", "credentials", "ranks"])
def test_each_dashboard_has_the_variables_and_links_to_the_others(board):
    variables = [each["name"] for each in BOARDS[board]["templating"]["list"]]
    assert variables[:4] == ["datasource", "run", "rank", "dataset"]
    (link,) = BOARDS[board]["links"]
    assert link["type"] == "dashboards" and link["includeVars"] and link["keepTime"]
    assert "placement" not in link
    assert all(link["tags"] == other["tags"] for other in BOARDS.values())
    for panel in panels(board):
        for source in (panel, *panel["targets"]):
            assert source["datasource"]["uid"] in [f"${{{name}}}" for name in variables]
    for target in re.findall(r"/d/([\w-]+)", json.dumps(BOARDS[board])):
        assert target in [other["uid"] for other in BOARDS.values()]


@pytest.mark.parametrize("board", BOARDS)
def test_each_panel_has_a_unit_a_line_on_how_to_read_it_and_a_place_of_its_own(board):
    cells = []
    for panel in BOARDS[board]["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += itertools.product(range(x, x + width), range(y, y + height))
    assert len(cells) == len(set(cells)) == 24 * (1 + max(y for _, y in cells))
    assert len({panel["id"] for panel in BOARDS[board]["panels"]}) == len(BOARDS[board]["panels"])
    for panel in panels(board):
        assert panel["description"].endswith("."), panel["title"]
        axis = panel["options"]["yAxis"] if panel["type"] == "heatmap" else panel["fieldConfig"]["defaults"]
        assert panel["type"] == "table" or axis["unit"], panel["title"]


def test_every_selector_follows_the_variables_that_its_metric_has():
    for _, title, query in queries():
        for name, matchers in re.findall(r"(shardscope_\w+)(\{.*?\})?", query):
            metric = catalogue.METRICS[re.sub("_(bucket|sum|count)$", "", name)]
            assert 'run=~"$run", rank=~"$rank"' in matchers, title
            assert ("$dataset" in matchers) == metric.per_dataset, title


def test_a_rank_that_is_stuck_shows_as_waiting_all_the_time(tmp_path):
    query = filled("overview", query_of("overview", "Waiting for data"), "2m")
    checks = [gives(f"{query} < bool 0.03", 4 * MINUTE, ""), gives(query, 9 * MINUTE, "")]
    series = list(Rank().block(5 * MINUTE, 20 * MINUTE).series("scraped"))
    promtool_test(tmp_path, [{"input_series": series, "promql_expr_test": checks}], rules=())


def test_with_hundreds_of_ranks_no_panel_shows_more_than_ten_and_the_straggler_is_on_top(tmp_path):
    ranks = [Rank(number).finish(MINUTE) for number in range(500, 700)]
    for rank in ranks:
        rank.set(catalogue.TRAINER_WAIT, 0.5 if rank.number == 617 else 0.01 + rank.number / 1e5)
        rank.set(catalogue.READ_BYTES, 1e6, source="store").set(catalogue.LEASES, 1, outcome="expired")

    def shown(title):
        return filled("ranks", query_of("ranks", title), "1m")

    checks = [
        gives(f"count({filled(board, query, '1m')}) > 10", MINUTE)
        for board, _, query in queries("ranks") + queries("credentials")
    ]
    for title in ("Ranks that wait most", "Worst ranks over time"):
        checks.append(gives(f"topk(1, {shown(title)}) > bool 0.3", MINUTE, 'rank="617",run="big"'))
    checks.append(gives(shown("Stragglers"), MINUTE, ""))
    series = [each for rank in ranks for each in rank.series("pushed")]
    promtool_test(tmp_path, [{"input_series": series, "promql_expr_test": checks}], rules=())


WITHOUT_DEV_PACKAGES = """
import sys
sys.modules.update(grafana_foundation_sdk=None, yaml=None, torch=None)
from shardscope.cli import main
main()
"""


def write(*arguments):
    return run_python(WITHOUT_DEV_PACKAGES, "dashboards", *arguments, check=False)


def test_the_command_writes_dashboards_and_rules_and_keeps_edits_unless_forced(tmp_path):
    folder = tmp_path / "new" / "folder"
    written = json.loads(write(folder, "--json").stdout)
    assert written["dashboards"] == [str(folder / "grafana" / f"{name}.json") for name in BOARDS]
    assert json.loads((folder / "grafana/ranks.json").read_text()) == BOARDS["ranks"]
    assert write(folder).returncode == 0

    (folder / "alerts.yml").write_text("mine")
    refused = write(folder)
    assert refused.returncode == 2 and "alerts.yml" in refused.stderr and "--force" in refused.stderr
    assert (folder / "alerts.yml").read_text() == "mine"
    assert write(folder, "--force").returncode == 0
    assert (folder / "alerts.yml").read_text() == RULES.read_text()


def test_the_command_refuses_a_file(tmp_path):
    (tmp_path / "file").write_text("mine")
    refused = write(tmp_path / "file")
    assert refused.returncode == 2 and "is a file" in refused.stderr
