"""Opens the report in an offline browser."""

import base64
import json
import shutil

import envs
import gymnasium as gym
import pytest
from control_envs import HeaterEnv, alternate_power
from helpers import COLLECT_ONLY_CONFIG, FORMAT_1_FIXTURES, ROOT, SMALL_CONFIG
from playwright.sync_api import sync_playwright

from td3 import TD3, write_report
from td3.errors import EnvError, SettingError
from td3.report.charts import BASELINE_COLOR, COLORS, LIMIT_COLOR

pytestmark = pytest.mark.slow

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
MARKUP_TEXT = "<img src=x onerror=alert(1)><script>alert(1)$\\frac{$&amp;"


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


def open_report(browser, path, width=1280):
    """Open `path`, and assert that it renders without errors, requests or horizontal overflow."""
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
    for event_name in ("dialog", "pageerror", "console"):
        page.on(event_name, lambda event: events.append(event))
    page.goto(path.as_uri())
    assert not events
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def get_chart_titles(page):
    return set(page.locator("figcaption").all_inner_texts())


def get_chart_svg(page, title):
    image_url = page.get_by_alt_text(f"Chart: {title}", exact=True).get_attribute("src")
    return base64.b64decode(image_url.partition(",")[2]).decode()


def get_performance_table(page):
    rows = [text.split("\t") for text in page.locator(".performance tbody tr").all_inner_texts()]
    return {label: cells for label, *cells in rows}


@pytest.fixture(scope="module")
def heater_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("heater") / "run"
    settings = {"constraints": ["temperature <= 307", "clock <= 9"], "eval_episodes": 2}
    TD3(HeaterEnv, **SMALL_CONFIG, **settings).learn(12, out=path)
    return path


@pytest.mark.parametrize("width", [360, 1280])
def test_baseline_is_drawn_and_tabulated(width, browser, heater_run, tmp_path, run_cli):
    file, report_path = ROOT / "tests/control_envs.py", tmp_path / "report.html"
    flags = ["--baseline", f"{file}:alternate_power", "--env", f"{file}:HeaterEnv"]
    flags += ["--env-kwargs", '{"ambient": 301}']
    assert run_cli("report", heater_run, "--out", report_path, *flags)[0] == 0
    page = open_report(browser, report_path, width)
    table = get_performance_table(page)
    assert {label: baseline for label, (_, baseline) in table.items()} == {
        "return": "24 (24 to 24)",
        "travel per step: power_kw": "8",
        "travel per step: switch": "0",
        "episodes with a violation": "10 of 10",
        "worst value: temperature <= 307": "309",
        "worst value: clock <= 9": "6",
    }
    summary = json.loads(run_cli("eval", heater_run, "--json", *flags)[1])
    assert table["return"][0].startswith(f"{summary['mean_return']:.5g} (")
    for title in ("power_kw", "switch", "clock[0]", "temperature <= 307"):
        svg = get_chart_svg(page, title)
        assert COLORS[0] in svg and BASELINE_COLOR in svg
    assert LIMIT_COLOR in get_chart_svg(page, "temperature <= 307")
    assert LIMIT_COLOR not in get_chart_svg(page, "power_kw")


def test_environment_is_needed_and_trusted_only_with_baseline(
    browser, heater_run, working_directory
):
    page = open_report(browser, write_report(heater_run, working_directory / "report.html"))
    assert {"travel per step: power_kw", "episodes with a violation"} < {
        *get_performance_table(page)
    }
    svg = get_chart_svg(page, "temperature <= 307")
    assert LIMIT_COLOR in svg and COLORS[0] in svg and BASELINE_COLOR not in svg
    with pytest.raises(EnvError, match="not a file under the current directory"):
        write_report(heater_run, "untrusted.html", baseline=alternate_power)
    with pytest.raises(SettingError, match="without baseline"):
        write_report(heater_run, "untrusted.html", env=HeaterEnv)
    assert not (working_directory / "untrusted.html").exists()
    assert write_report(
        heater_run, "trusted.html", baseline=alternate_power, env=HeaterEnv
    ).exists()


def test_group_from_format_1_is_compared_with_baseline(browser, tmp_path):
    group, options = FORMAT_1_FIXTURES / "group", {"env_kwargs": {"max_episode_steps": 5}}
    path = write_report(group, tmp_path / "report.html", baseline=lambda _: [1.0], **options)
    policy, baseline = get_performance_table(open_report(browser, path))[
        "travel per step: action[0]"
    ]
    assert float(policy) > 0 == float(baseline)


@pytest.mark.parametrize(("random_return", "is_cut"), [(-1e6, True), (-100, False)])
def test_random_phase_does_not_flatten_return_axis(
    random_return, is_cut, browser, pendulum_run, tmp_path
):
    returns = [random_return, *range(-90, 0, 10)]
    records = [
        {"step": 100 * index, "seconds": index, "train/return": value}
        for index, value in enumerate(returns, 1)
    ]
    (pendulum_run / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    page = open_report(browser, write_report(pendulum_run, tmp_path / "report.html"))
    svg = get_chart_svg(page, "Return against steps")
    assert ">-40<" in svg and "k<" not in svg.replace(">1k<", "")
    assert ("down to -1,000,000, are below the axis" in page.inner_text("body")) == is_cut


@pytest.mark.parametrize("width", [360, 1280])
def test_report_compares_two_runs(width, browser, pendulum_run, tmp_path, run_cli):
    other_run, report_path = tmp_path / "other", tmp_path / "report.html"
    agent = TD3("Pendulum-v1", **SMALL_CONFIG, eval_every=400, eval_episodes=2, gamma=0.5)
    agent.learn(50, out=other_run)
    assert run_cli("report", pendulum_run, other_run, "--out", report_path)[0] == 0
    page = open_report(browser, report_path, width)
    assert get_chart_titles(page) >= {
        "Return against steps",
        "Return against seconds",
        "Estimated against real return",
        "Critic loss",
        "Actor loss",
        "action[0]",
        "observation[2]",
    }
    assert page.locator("#differing tbody tr").all_inner_texts() == ["gamma\t0.99\t0.5"]


def test_group_row_has_interval_and_seed_count(browser, tmp_path):
    page = open_report(browser, write_report(FORMAT_1_FIXTURES / "group", tmp_path / "report.html"))
    best, latest, steps, _, seed_count = page.locator("#summary td").all_inner_texts()
    assert " to " in best and " to " in latest and (steps, seed_count) == ("200", "2")


def test_user_text_is_escaped_and_many_features_use_heatmap(browser, tmp_path):
    class MarkupNameEnv(envs.ConstantRewardEnv):
        observation_space = gym.spaces.Dict(
            {MARKUP_TEXT: gym.spaces.Box(-1, 1), "vector": gym.spaces.Box(-1, 1, (3,))}
        )
        action_space = gym.spaces.Box(-1, 1, (13,))

        def observe(self):
            return {MARKUP_TEXT: [0], "vector": [0, 0, 0]}

        def step(self, action):
            return *super().step(action)[:4], {MARKUP_TEXT: 1.0}

    TD3(MarkupNameEnv, **SMALL_CONFIG).learn(5, out=tmp_path / MARKUP_TEXT)
    page = open_report(browser, write_report(tmp_path / MARKUP_TEXT, tmp_path / "report.html"))
    assert {MARKUP_TEXT, f"{MARKUP_TEXT}[0]", "Actions"} <= get_chart_titles(page)
    assert MARKUP_TEXT in page.title() and page.locator("script").count() == 0


def test_report_reads_run_during_training(browser, tmp_path):
    page_texts = []

    def capture_report(agent):
        if agent.steps == 2500:  # a record that is only partly written
            with (tmp_path / "run/metrics.jsonl").open("a") as file:
                file.write('{"step": 30')
        if agent.steps in (1, 2500):
            report_path = write_report(tmp_path / "run", tmp_path / "report.html")
            page_texts.append(open_report(browser, report_path).inner_text("body"))

    agent = TD3(envs.StepCounterEnv, **COLLECT_ONLY_CONFIG)
    agent.learn(2500, capture_report, out=tmp_path / "run")
    assert "No metrics yet" in page_texts[0]
    assert "2,000" in page_texts[1] and "is_success" in page_texts[1]
