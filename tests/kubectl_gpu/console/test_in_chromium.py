"""The console in Debian's Chromium, on a sandbox with the real plugin and three GPUs."""

import contextlib
import http.client
import json
import re
import signal
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from gpu_sandbox import faults
from tests.support import console, make
from tests.support.cluster import Cluster, eventually

pytestmark = [pytest.mark.slow, pytest.mark.minutes(2)]

PROGRAM = Path(sys.executable).with_name("kubectl-gpu")
HOSTILE = '<img src=x onerror=alert(1)>"\u202e'


def serving(kubeconfig, *flags):
    return console.serving(PROGRAM, "ui", f"--kubeconfig={kubeconfig}", *flags)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two teams' pods, which the tests leave as they are."""
    settings = ["scheduling.holdAfterSeconds=1", "scheduling.preemption=false"]
    options = {"gpus": "a100-40gb,h100,t4", "stand_in": True, "settings": settings}
    with Cluster.up(tmp_path_factory.mktemp("console"), **options) as cluster:
        cluster.vision, cluster.speech = cluster.new_namespace(), cluster.new_namespace()
        cluster.create(
            make.budget("vision", [cluster.vision], "16Gi", "200Gi"),
            make.budget("speech", [cluster.speech], "40Gi"),
        )
        pods = {
            "busy": (cluster.vision, 0, make.mps(25, "8Gi", "Cluster"), (6144, 16)),
            "roomy": (cluster.vision, 0, make.mps(50, "20Gi", "Cluster"), (2048, 4)),
            "asleep": (cluster.speech, 0, make.mps(20, "4Gi", "Cluster"), (0, 0)),
            "sliced": (cluster.speech, 1, make.mig("3g.40gb"), (30720, 30)),
        }
        for name, (namespace, index, spec, _) in pods.items():
            cluster.start(name, spec | make.on_index(index), namespace)
        for name, (namespace, index, _, (mib, busy)) in pods.items():
            uid = cluster.running(name, namespace)["metadata"]["uid"]
            if mib:
                cluster.machine().add_process(index, mib, uid, busy)
        cluster.start("large", make.on_index(1), cluster.vision)
        cluster.start("hopeless", {"gpuType": "nvidia-b200"}, cluster.speech)
        cluster.namespace = cluster.new_namespace()
        yield cluster


@pytest.fixture(scope="module")
def address(cluster):
    with serving(cluster.sandbox.kubeconfig) as address:
        yield address


@pytest.fixture(scope="module")
def chromium():
    with console.chromium() as chromium:
        yield chromium


@pytest.fixture
def page(chromium, address):
    with console.opened(chromium, address) as page:
        yield page


def row(page, text):
    return page.locator("tbody tr", has_text=text)


def words(*cells):
    """Cells of a row, in this order."""
    return re.compile(r"[\s\S]*?".join(map(re.escape, cells)))


def part(inner, outer):
    return inner.bounding_box()["width"] / outer.bounding_box()["width"]


def test_the_fleet_has_totals_and_shares_with_their_real_use(cluster, page):
    expect(page.locator("h1")).to_have_text("3 GPUs, 48% booked")
    expect(row(page, "A100-40GB")).to_have_text(
        words("1", "1", "0", "0", "0", "0.95 (95%)", "32 of 39Gi")
    )
    busy = page.locator("a.share", has_text="busy")
    expect(busy).to_have_accessible_name(
        f"{cluster.vision}/busy, team vision: MPS 25% 8Gi. Uses memory: 6Gi, "
        "compute: ~10% (an estimate)."
    )
    assert part(busy, page.locator(".bar").first) == pytest.approx(0.25, abs=0.01)
    used = [part(meter.locator("i"), meter) for meter in busy.locator(".meter").all()]
    # Its threads may have been busy for all of the MPS server's 20 %.
    assert used == pytest.approx([6 / 8, 0.2], abs=0.02)
    expect(page.locator("a.share b")).to_have_text(["VI", "VI", "SP", "SP"])


def test_mig_has_its_layout_and_compute_that_is_unknown_is_not_zero(page):
    gpu = page.locator(".gpu", has_text="H100")
    expect(gpu.locator(".slice")).to_have_count(4)
    share = gpu.locator("a.share")
    expect(share).to_have_accessible_name(
        re.compile("3g.40gb. Uses memory: 30Gi, compute: unknown")
    )
    expect(share.locator(".meter")).to_have_class(["meter", "meter unknown"])
    assert part(share, gpu.locator(".bar")) == pytest.approx(0.5, abs=0.01)


def test_teams_the_queue_and_a_hold(cluster, page):
    expect(page.locator(".gpu", has_text="H100")).to_contain_text(
        f"Held for {cluster.vision}/large"
    )
    page.get_by_role("link", name="Teams").click()
    expect(row(page, "vision")).to_have_text(words("16Gi", "30Gi", "14Gi", "200Gi", "0.75"))
    expect(row(page, "speech")).to_have_text(words("40Gi", "48Gi", "8Gi", "none", "0.7"))
    page.get_by_role("link", name="Queue").click()
    expect(page.locator("tbody tr")).to_have_text(
        [
            words(
                "1",
                "/large",
                "vision",
                "room is held on node-1",
                "in use with MIG",
                "can help",
            ),
            words("/hopeless", "speech", "UnknownType", "the types here are", "will not help"),
        ]
    )


def test_filters_links_and_the_address_keep_the_view(cluster, page):
    gpus = page.locator(".gpu .which a")
    for change, shown in (
        (lambda: page.locator("[name=team]").select_option("vision"), ["0"]),
        (lambda: page.locator("[name=namespace]").select_option(cluster.speech), ["0", "1"]),
        (lambda: page.locator("[name=model]").select_option(label="T4"), ["2"]),
        (lambda: page.locator("[name=node]").fill("node-7"), []),
        (lambda: page.locator("[name=q]").fill("SLICED h100"), ["1"]),
        (lambda: page.get_by_role("link", name="1 idle").click(), ["2"]),
    ):
        change()
        for _ in ("as chosen", "after a reload"):
            expect(page.get_by_role("link", name="Clear filters")).to_be_visible()
            expect(gpus).to_have_text([re.compile(f"^{index} ") for index in shown])
            page.reload()
        page.get_by_role("link", name="Clear filters").click()
        expect(gpus).to_have_count(3)
    page.get_by_role("link", name="GPU node-1/0").click()
    expect(page.locator("dl")).to_contain_text("0000:10:00.0")
    row(page, "roomy").get_by_role("link").first.click()
    expect(page.locator("h1")).to_have_text(f"Pod {cluster.vision}/roomy")
    page.reload()
    expect(page.locator("main")).to_contain_text("Running on node-1")
    page.go_back()
    expect(page.locator("h1")).to_contain_text("GPU node-1/0")


def test_it_works_by_keyboard_and_changes_leave_the_focus_alone(cluster, page):
    page.keyboard.press("/")
    page.keyboard.type("t4")
    expect(page.locator(".gpu")).to_have_count(1)
    link = page.get_by_role("link", name="GPU node-1/2")
    for _ in range(20):
        if not link.evaluate("link => link === document.activeElement"):
            page.keyboard.press("Tab")
    cluster.start("passing", make.on_index(2))
    expect(page.locator("a.share")).to_have_text(re.compile("passing"))
    cluster.remove("passing")
    expect(page.locator("a.share")).to_have_count(0)
    expect(link).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Nobody holds this GPU.")


def test_faults_cordons_and_a_drained_node_are_marked_and_text_stays_text(cluster, address, page):
    gpu = page.locator(".gpu", has_text="T4")
    cluster.gpu("cordon", "node-1/2", f"--reason={HOSTILE}")
    expect(gpu).to_contain_text('Cordoned: <img src=x onerror=alert(1)>"\\u202e')
    faults.inject(cluster.sandbox, "node-1", 2, "xid", "79")
    expect(gpu).to_contain_text(re.compile(r"Fault: it raised Xid 79 \(since 20"))
    cluster.run("kubectl", "cordon", "node-1")
    expect(page.locator(".node h2")).to_contain_text("Closed: the node is cordoned or drained")
    expect(page.locator(".chips")).to_have_text(
        words("0 in use", "3 closed", "1 faulty", "1 cordoned")
    )
    for name in ("q", "team", "node", "page", "pod", "gpu", "view", "least"):
        page.goto(f"{address}?{name}={HOSTILE}")
        expect(page.locator("main img")).to_have_count(0)
    cluster.run("kubectl", "uncordon", "node-1")
    cluster.gpu("uncordon", "node-1/2", "--clear-faults")
    faults.inject(cluster.sandbox, "node-1", 2, "repair", "")
    page.goto(address)
    expect(gpu.locator(".free")).to_have_text("whole GPU")


def test_waste_names_the_idle_and_the_size_to_ask_for(cluster, page):
    page.get_by_role("link", name="Waste").click()
    expect(page.locator("#idle tbody tr")).to_have_text(
        [words("/asleep", "speech", "no process", "0.2")]
    )
    expect(page.locator("#idle tbody tr")).to_contain_text("delete it or scale its owner down")
    expect(page.locator("#oversized tbody tr")).to_have_text(
        [words("/roomy", "MPS 50% 20Gi", "2Gi", "20%", "3Gi")]
    )
    expect(page.locator("main .notice")).to_contain_text("The compute of 1 pod is unknown")
    page.locator("[name=least]").select_option("3600")
    expect(page.locator("tbody tr")).to_have_count(0)
    expect(page.locator("h1")).to_contain_text("match the filters")


@pytest.mark.parametrize(
    ("view", "text", "found"),
    [
        ("", "held", "H100"),
        ("", "3g.40gb", "H100"),
        ("", "whole gpu", "T4"),
        ("queue", "will not help", "hopeless"),
        ("waste", "delete it", "asleep"),
    ],
)
def test_search_finds_what_is_on_the_page(page, address, view, text, found):
    page.goto(f"{address}?view={view}")
    page.locator("[name=q]").fill(text)
    expect(page.locator("tbody tr" if view else ".gpu")).to_have_text([re.compile(found)])


def test_a_filter_says_where_a_size_fits_for_a_namespace(cluster, page):
    page.get_by_label("Namespace").select_option(cluster.speech)
    # The A100 has room, but only with `scope: Cluster`, and what is left of the H100 is held.
    for size, gpus in {"2Gi": ["2"], "1g.10gb": [], "1": ["2"], "20Gi": [], "20 GB": []}.items():
        page.get_by_label("Fits").fill(size)
        expect(page.locator("h1")).to_contain_text(f"with room for {size} in {cluster.speech}")
        expect(page.locator(".gpu .which a")).to_have_text([re.compile(f"^{n} ") for n in gpus])
    expect(page.locator("#notes")).to_contain_text("'20 GB' is not a size")


def test_focus_stays_with_its_pod_as_rows_change_places_and_back_returns_there(cluster, page):
    page.set_viewport_size({"width": 360, "height": 400})
    page.get_by_role("link", name="Queue").click()
    link = page.get_by_role("link", name=f"{cluster.speech}/hopeless")
    link.focus()
    link.evaluate("link => { link.onblur = () => { window.hasBlurred = true; }; }")
    cluster.start("ahead", make.on_index(0))
    expect(page.locator("tbody tr")).to_have_text(
        [words("ahead"), words("large"), words("hopeless")]
    )
    cluster.remove("ahead")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(link).to_be_focused()
    assert not page.evaluate("window.hasBlurred")
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("Pod ")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0


def test_a_pod_over_its_limit_is_marked_and_a_new_team_changes_no_colour(cluster, page):
    colour = page.locator("a.share", has_text="busy").get_attribute("class").split()
    cluster.create(make.budget("aardvark", None))
    uid = cluster.get("pods", "busy", cluster.vision)["metadata"]["uid"]
    pid = cluster.machine().add_process(0, 2100, uid, 0)
    try:
        expect(page.locator(".mark.fault")).to_have_text(
            f"! {cluster.vision}/busy is over its memory limit"
        )
        expect(page.locator("[name=team]")).to_contain_text("aardvark")
        assert set(colour) < set(page.locator("a.share.over").get_attribute("class").split())
    finally:
        cluster.machine().end_process(pid)
        cluster.delete("gpubudgets", "aardvark")
    expect(page.locator(".mark.fault")).to_have_count(0)


CONTRAST = """(element) => {
  const light = (colour) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const bytes = [...canvas.getImageData(0, 0, 1, 1).data];
    const [r, g, b] = bytes.map((n) => ((n / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let behind = element;
  while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  const pair = [light(getComputedStyle(element).color), light(getComputedStyle(behind).backgroundColor)];
  return Math.max(...pair) / Math.min(...pair);
}"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1400), ("dark", 360)])
def test_all_text_has_the_contrast_that_wcag_asks_and_fits_the_window(
    chromium, address, scheme, width
):
    options = {"color_scheme": scheme, "viewport": {"width": width, "height": 800}}
    with console.opened(chromium, address, **options) as page:
        for view in ("", "view=teams", "view=queue", "view=waste", "gpu=node-1/0"):
            page.goto(f"{address}?{view}")
            texts = page.locator("#page :is(a, b, h1, td, th, .badge, .mark, .dim, .notice)")
            assert min(texts.evaluate_all(f"(all) => all.map({CONTRAST})")) >= 4.5, view
            assert page.evaluate("document.documentElement.scrollWidth") == width, view
            sideways = (
                "(all) => all.filter((panel) => panel.scrollWidth > panel.clientWidth).length"
            )
            assert page.locator(".panel").evaluate_all(sideways) == 0, view


def test_a_tenant_sees_what_list_shows_them_and_no_other_teams_names(cluster, chromium):
    kubeconfig = cluster.tenant_kubeconfig(cluster.speech)
    listed = json.loads(cluster.gpu("list", "-ojson", f"--kubeconfig={kubeconfig}"))["holders"]
    with serving(kubeconfig) as address, console.opened(chromium, address) as page:
        expected = [words(h["pods"][0], h["node"], h["share"]) for h in listed]
        expect(page.locator("#pods tbody tr")).to_have_text(expected)
        assert len(expected) == 2
        expect(row(page, "sliced")).to_contain_text("30Gi")
        expect(row(page, "nvidia-tesla-t4")).to_contain_text("1 \u00d7 whole GPU")
        for search, said in {
            "view=teams": "48Gi",
            "view=queue": "hopeless",
            "fits=10Gi": "With room for 10Gi",
            "view=waste": "asleep",
            f"pod={cluster.speech}/asleep": "Memory in use 0Mi",
            "gpu=node-1/0": "you may not see it",
        }.items():
            page.goto(f"{address}?{search}")
            expect(page.locator("main")).to_contain_text(said, use_inner_text=True)
            assert not re.search(f"vision|/busy|roomy|/large|{cluster.vision}\\b", page.content())


def get(address, path, host=None, method="GET"):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(address).netloc)) as connection:
        connection.request(method, path, headers={"Host": host} if host else {})
        return connection.getresponse()


def test_it_answers_only_reads_with_its_token_at_a_name_of_loopback(cluster, address):
    own, port = urlsplit(address).path, urlsplit(address).port
    assert get(address, own, f"localhost:{port}").status == 200
    for path in ("/", "/style.css", own[:-2] + "/", "/%C3%A9/"):
        assert get(address, path).status == 403
    for host in ("example.com", f"localhost.example.com:{port}", f"127.0.0.1:{port}@example.com"):
        assert get(address, own, host).status in (400, 403)
    assert get(address, own, method="POST").status == 405
    assert get(address, own + "../server.py").status == 404
    policy = get(address, own).headers["Content-Security-Policy"]
    assert (policy.startswith("default-src 'none'"), "unsafe" in policy) == (True, False)
    listening = f"0100007F:{port:04X} 00000000:0000 0A"
    assert listening in Path("/proc/net/tcp").read_text()
    taken = cluster.attempt("kubectl", "gpu", "ui", f"--port={port}")
    assert (taken.returncode, "--port: cannot listen" in taken.stderr) == (1, True)


def test_a_page_whose_command_has_ended_says_so(cluster, chromium):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with contextlib.ExitStack() as pages:
        with serving(cluster.sandbox.kubeconfig, f"--port={port}", "-n", cluster.speech) as address:
            assert urlsplit(address).port == port
            page = pages.enter_context(console.opened(chromium, address))
            expect(page.locator(".gpu")).to_have_count(2)
        expect(page.get_by_role("alert")).to_contain_text("Not live")
        expect(page.locator("#status")).to_be_hidden()


def test_a_role_that_may_list_and_not_watch_still_sees_changes(cluster, chromium):
    rules = [f"--resource={name}" for name in ("gpunodes", "resourceclaims")]
    cluster.run("kubectl", "create", "clusterrole", "lister", "--verb=list", *rules)
    account = f"--serviceaccount={cluster.namespace}:default"
    cluster.run(
        "kubectl", "create", "clusterrolebinding", "lister", "--clusterrole=lister", account
    )
    kubeconfig = cluster.tenant_kubeconfig(role="lister")
    with serving(kubeconfig) as address, console.opened(chromium, address) as page:
        expect(page.locator("#notices")).to_contain_text("Drained nodes are not shown")
        expect(page.locator("a.share").first).to_have_accessible_name(re.compile("memory: unknown"))
        cluster.gpu("cordon", "node-1/2")
        expect(page.locator(".gpu", has_text="T4")).to_contain_text("Cordoned")
        cluster.gpu("uncordon", "node-1/2")


def test_the_queue_has_pods_that_the_controller_has_not_looked_at(cluster, page):
    page.get_by_role("link", name="Queue").click()
    cluster.sandbox.stop("controller")
    try:
        cluster.start("early", schedulingGates=[{"name": f"{make.GROUP}/allocation"}])
        expect(row(page, "/early")).to_have_text(words("no budget", "Unseen", "controller is down"))
        expect(page.locator("#status")).to_have_text("◐ Partly live")
        cluster.remove("early")
        expect(row(page, "/early")).to_have_count(0)
    finally:
        cluster.sandbox.start("controller")
        cluster.wait_for_leader()


@pytest.mark.parametrize("how", [pytest.param("hangs", marks=pytest.mark.nightly), "etcd", "ends"])
def test_it_says_when_it_has_lost_the_cluster_and_recovers(cluster, page, how):
    frozen, busy = (
        "etcd" if how == "etcd" else "apiserver",
        page.locator("a.share", has_text="busy"),
    )
    expect(busy).to_have_accessible_name(re.compile("memory: 6Gi"))
    if how != "ends":
        cluster.sandbox.send(frozen, signal.SIGSTOP)
    else:
        cluster.sandbox.stop("apiserver", signal.SIGKILL)
    try:
        expect(page.locator("#notices")).to_contain_text("Lost the cluster")
        expect(page.locator("#status")).to_have_text("✕ Not live")
        expect(page.locator(".gpu")).to_have_count(3)
        expect(busy).to_have_accessible_name(re.compile("memory: 6Gi"))
        expect(page.locator("#notices")).not_to_contain_text("SSLContext")
    finally:
        cluster.sandbox.send(frozen, signal.SIGCONT)
        cluster.start_api_server()
    eventually(lambda: cluster.gpu("cordon", "node-1/2", f"--reason=after it {how}"))
    expect(page.locator(".gpu", has_text="T4")).to_contain_text(f"after it {how}")
    expect(page.locator("#status")).to_have_text("● Live")
    cluster.gpu("uncordon", "node-1/2")
