"""lm-eval scores a model through the server as it does through transformers. It is in the extra `clients`."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import smollm2_folder
from tests.support.servers import in_a_process

QUESTIONS = [
    ("What is the capital of France?", ["The capital", "Paris", "the city of Madrid"], 1),
    ("What do bees make?", ["Honey", "Milk and cheese", "Steel"], 0),
    ("Which word is Korean?", ["bonjour", "안녕하세요", "👩‍🔬"], 1),
    ("What is 2 + 2?", ["5", "22", "4"], 2),
    ("Which planet is the largest?", ["Mars", "Jupiter", "Mercury, by far"], 1),
]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}


def write_task(folder):
    rows = (json.dumps({"question": text, "choices": choices, "label": label}) for text, choices, label in QUESTIONS)
    (folder / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))


def evaluate(folder, backend, arguments, *more):
    """Return the task's scores, and each answer's log-likelihood and whether it is the greedy one."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--batch_size", "4"]
    command += ["--tasks", "quiz", "--include_path", folder, "--log_samples", "--output_path", folder / backend, *more]
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run(command, check=True, cwd=folder, env=environment, timeout=600)
    [results], [samples] = ((folder / backend).rglob(name) for name in ("results_*.json", "samples_*.jsonl"))
    answers = [it for line in samples.read_bytes().splitlines() for it in json.loads(line)["filtered_resps"]]
    scores = json.loads(results.read_bytes())["results"]["quiz"]
    return scores, [float(likelihood) for likelihood, _ in answers], [str(is_greedy) for _, is_greedy in answers]


@pytest.mark.slow
def test_a_multiple_choice_task_scores_as_with_transformers(tmp_path):
    write_task(tmp_path)
    model = smollm2_folder()
    with in_a_process(model, "--dtype", "float32", "--max-context", 256, "--device", "cpu") as served:
        ours = evaluate(tmp_path, "local-completions", f"model={model},base_url={served.url}/v1/completions")
    scores, likelihoods, are_greedy = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32", "--device", "cpu")
    assert (len(likelihoods), set(are_greedy)) == (15, {"True", "False"})
    assert ours == (scores, pytest.approx(likelihoods, abs=1e-3), are_greedy)
