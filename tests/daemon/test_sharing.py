"""Daemons that share a folder: what each takes, who searches, and the fleet's pins."""

import random
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from kogtune.daemon import jobs, loop, sharing
from kogtune.daemon.due_jobs import Deployment, DeploymentState, Job
from kogtune.daemon.following import identity, rows_for_offer, rows_for_pin, with_offer
from kogtune.daemon.settings import load
from kogtune.daemon.survey import survey
from kogtune.db.records import Dated, utc_now
from kogtune.db.store import Store
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.tuning.device_locks import DeviceLocks
from kogtune.fleet.shared_folder import Claim, FleetPin, SharedFolder, digest
from kogtune.probes.identity import identify
from kogtune.probing import probe
from kogtune.tuner.trial import TrialRunner
from tests.support.daemons import daemon, ended
from tests.support.fleets import KEY, at, report, tuning
from tests.support.servers import until


class Host:
    """One key's history on a host, which takes whatever it is offered."""

    def __init__(self, *rows):
        self.history = []
        self.store(*rows)

    def store(self, *rows, minute=0):
        self.history[:0] = [Dated(at(minute), row) for row in reversed(rows)]

    @property
    def tuning(self):
        return self.history[0].record if self.history else None

    def settle(self, shared=(), pins=(), refused=(), minute=0):
        """Obey and take until nothing is left. Return the number of checks on a device."""
        for checks in range(3):
            state = DeploymentState(Deployment("it"), KEY, (), "580", self.tuning, {}, history=tuple(self.history))
            if rows := rows_for_pin(state, pins):
                self.store(*rows, minute=minute)
                return self.settle(shared, pins, refused, minute) + checks
            if not (offer := with_offer(Job("it", (), state, None, ""), shared, pins, refused).offer):
                return checks
            self.store(*rows_for_offer(state, offer), minute=minute)
        pytest.fail("it never settles")


def fleet_pin(of, minute, pinned=True):
    return [FleetPin(tuning=replace(of, pinned=pinned), written_at=at(minute))]


def test_a_host_takes_the_newest_tuning_of_its_key_that_it_hasnt_refused():
    old, new, other = tuning(4, 1), tuning(8, 2), tuning(16, 3, key=replace(KEY, kernel="newer"))
    for own, refused, expected in ((None, (), new), (old, (), new), (None, [identity(new)], old), (new, (), new)):
        (host := Host(*filter(None, [own]))).settle([old, new, other], refused=refused)
        assert host.tuning.config == expected.config


def test_a_hosts_own_pin_and_rollback_outlast_what_came_before_them():
    good, bad = tuning(4, 1), tuning(8, 2)
    (host := Host(good, bad)).store(good.with_origin("rollback", pinned=True), minute=5)
    assert host.settle([bad, tuning(16, 9)], fleet_pin(bad, 4)) == 0
    host.store(good.with_origin("release"), minute=6)
    assert host.settle([bad], fleet_pin(bad, 4)) == 0 and host.tuning.config == good.config
    assert host.settle([bad, tuning(16, 9)]) == 1


def test_a_pin_that_engines_skip_does_not_keep_a_host_from_a_shared_tuning():
    host = Host(replace(tuning(4, 1), key=replace(KEY, kernel="older"), pinned=True))
    state = DeploymentState(Deployment("it"), KEY, (), "580", None, {}, history=tuple(host.history))
    assert with_offer(Job("it", (), state, "untuned", ""), [tuning(8, 2)], (), ()).offer.config == tuning(8, 2).config


def test_a_fleets_rollback_needs_a_check_only_where_the_config_is_new_and_its_release_doesnt_undo_it():
    good, bad = tuning(4, 1), tuning(8, 2)
    hosts = Host(good, bad), Host(bad), Host(replace(bad, key=replace(KEY, kernel="older"), pinned=True))
    assert [host.settle([bad], fleet_pin(good, 5), minute=9) for host in hosts] == [0, 1, 1]
    assert {(host.tuning.config["warps"], host.tuning.pinned) for host in hosts} == {(4, True)}
    for host in (*hosts, Host()):  # the release was written before they obeyed the pin
        host.settle([bad, good], fleet_pin(good, 6, pinned=False), minute=10)
        assert (host.tuning.config, host.tuning.pinned) == (good.config, False)


@pytest.mark.parametrize("seed", range(20))
def test_hosts_that_hear_of_each_other_in_any_order_end_with_one_config(seed):
    rng, hosts = random.Random(seed), [Host() for _ in range(4)]
    for minute in range(30):
        host, peer = rng.sample(hosts, 2)
        if rng.random() < 0.3 or not minute:
            host.store(newest := tuning(minute, minute))
        else:
            host.settle(filter(None, [peer.tuning]))
    shared = [host.tuning for host in hosts if host.tuning]
    assert all(host.settle(shared) <= 1 and host.tuning.config == newest.config for host in hosts)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_READ_PERIOD_S", 0.01)
    (path := tmp_path / "fleet").mkdir()
    return SharedFolder(path)


def test_the_earlier_claim_stands_until_its_host_falls_silent(folder, monkeypatch):
    folder.write(report("rival", claim=Claim(key=digest(KEY), since=utc_now())))
    with closing(sharing.Sharing(Store(), load(None, [], {"share": str(folder.path)}))) as host:
        assert host.why_not_search(replace(KEY, dtype="float16")) is None
        host.show((), (), KEY)
        assert host.why_not_search(KEY) == "rival is searching"
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda usual=time.monotonic: usual() + 121)
            assert host.why_not_search(KEY) is None
        folder.write(report("rival", claim=Claim(key=digest(KEY), since=utc_now())))
        until(lambda: host.why_not_search(KEY) is None)
    [own] = (seen.content for seen in folder.read() if seen.content.id != "rival")
    assert (own.running, own.claim) == (False, None)


@pytest.fixture
def once(model, folder, tmp_path, monkeypatch, trials_in_process, kogtune_json):
    """`once(name, *flags)` runs the daemon of a host in this process, and returns its jobs and its latest tuning."""

    def run_here(_daemon, _preemption, _timeout_s, function, *arguments):
        return (survey if function == "survey.survey" else getattr(jobs, function.partition(".")[2]))(*arguments)

    monkeypatch.setattr(loop.Daemon, "_run_in_process", run_here)
    monkeypatch.setattr(loop, "_COOLING_S", -10)
    monkeypatch.setattr(jobs, "_PreemptibleRunner", lambda _lease, *arguments: TrialRunner(*arguments))

    def run(name, *flags):
        where = "--model", model("tiny"), "--device", "cpu", "--db", tmp_path / name, "--share", folder.path
        status = kogtune_json("daemon", "--once", "--trials", 1, *where, *flags)
        done = {result for result, count in status["jobs"].items() if count} - {"probed"}
        return done, next(iter(Store(tmp_path / name).current_tunings()), None)

    return run


def test_a_follower_checks_the_searchers_config_and_obeys_its_pin(
    once, model, folder, tmp_path, kogtune_json, monkeypatch
):
    assert once("follower", "--follow") == (set(), None)
    _, won = once("searcher")
    done, taken = once("follower", "--follow")
    assert (done, taken.config, taken.measured_at, taken.origin) == ({"taken"}, won.config, won.measured_at, "import")
    assert taken.tokens_per_s != won.tokens_per_s and not Store(tmp_path / "follower").all_trials()
    assert once("searcher") == (set(), won)
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "logits", lambda *arguments, usual=TorchBackend.logits: usual(*arguments) * 1.1)
        assert once("faulty", "--follow") == ({"refused"}, None)
    pin = "pin", model("tiny"), "--device", "cpu", "--db", tmp_path / "searcher", "--share", folder.path
    for flags in ((), ("--release",)):
        kogtune_json(*pin, *flags)
        with DeviceLocks(Store(tmp_path / "follower").folder, "cpu").busy():
            assert once("follower", "--follow")[1].pinned == (not flags)
    assert len(kogtune_json("fleet", folder.path)["hosts"]) == 3


@pytest.mark.slow
def test_three_daemons_search_once_between_them_through_a_kill_of_the_searcher(model, folder, tmp_path):
    probe(identify("cpu"), probed := Store(tmp_path / "probed"), quick=True)
    entry = f"{{model='{model('llama2')}', device='cpu'}}"
    (file := tmp_path / "kogtune.toml").write_text(f"models = [{entry}]\nshare = 'fleet'\nshare_timeout = '8s'")
    with ExitStack() as running:

        def start(name):
            return running.enter_context(daemon("--config", file, db=tmp_path / name))

        for name in "abc":
            (tmp_path / name).write_bytes(probed.path.read_bytes())
        hosts = list(map(start, "abc"))
        [first] = hosts[0].until(lambda: [host for host in hosts if host.store.all_trials()])
        first.process.send_signal(signal.SIGSTOP)
        workers = first.workers()
        first.process.kill()
        assert ended(workers) and not first.store.current_tunings()
        hosts.remove(first)
        hosts[0].until(lambda: all(host.store.current_tunings() for host in hosts))
        hosts.append(start(first.store.path.name))
        counts = [host.until_all("ok").jobs for host in hosts]
    assert sorted((it["promoted"] + it["kept"], it["taken"], it["failed"]) for it in counts) == [
        (0, 1, 0),
        (0, 1, 0),
        (1, 0, 0),
    ]
    assert sum(bool(host.store.all_trials()) for host in hosts) == 2
    assert len({identity(host.store.current_tunings()[0]) for host in hosts}) == 1
