"""Runs a check. Headrace runs first and is shut down, so that it never shares the memory with the library."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from headrace.adapters.folders import TOKENIZER, saved_table_rows
from headrace.api.config import ExecutorConfig
from headrace.api.request import Request, SamplingConfig
from headrace.api.result import Response
from headrace.base.errors import RequestError, StartupError, first_line
from headrace.base.host import available_memory
from headrace.checking.cases import NEW_TOKENS, Case, MismatchError, Suite
from headrace.checking.decoders import decoder_suite
from headrace.checking.encoder_decoders import encoder_decoder_suite
from headrace.checking.libraries import explained, import_library, quiet_libraries
from headrace.checking.pooled import pooled_suite
from headrace.checking.precisions import plan_runs
from headrace.checking.report import Finding, Precision, Report, Verdict
from headrace.checking.subject import Subject
from headrace.executor import Executor
from headrace.runner.sizing import NotEnoughMemoryError, require_memory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _CaseRun:
    """Headrace's response to one case, with one adapter and at one precision."""

    suite: Suite
    case: Case
    adapter: str | None
    precision: Precision
    response: Response


def check(model: str, config: ExecutorConfig, prompt_tokens: int | None = None) -> Report:
    """Raises `StartupError` if Headrace or the library cannot open the model."""
    if config.is_routed or config.participant_ids:
        raise StartupError("a check runs one engine, so leave out the options for replicas, Ray and participant_ids")
    subject = Subject.open(model, config)
    if prompt_tokens:
        _check_length(subject, prompt_tokens)
    with quiet_libraries():
        needed = 4 * subject.spec.num_parameters
        require_memory("the library's model in float32", needed, available_memory(), "check on a larger machine")
        with explained("prepare the inputs"):
            suites = _suites(subject, prompt_tokens)
        report = Report(list(dict.fromkeys(suite.library for suite in suites)))
        report.notes += [note for suite in suites for note in suite.notes]
        adapters = _peft_adapters(subject, config, report)

        case_runs = []
        runs = plan_runs(subject, prompt_tokens)
        for precision, run_config in runs.items():
            logger.info("running Headrace in %s", precision.name)
            try:
                case_runs += _run_cases(subject, run_config, precision, suites, list(adapters))
            except NotEnoughMemoryError as error:
                if precision == list(runs)[-1]:
                    raise
                report.notes.append(f"Headrace could not run in float32, so only large faults show: {error}.")
        for suite in suites:
            logger.info("running %s", suite.library)
            report.findings += _compare(suite, [run for run in case_runs if run.suite is suite], adapters)
    return report


def _check_length(subject: Subject, prompt_tokens: int) -> None:
    if subject.spec.encoder and subject.spec.encoder.mel_bins:
        raise StartupError("--prompt-tokens does not apply to a model that reads audio")
    limit = subject.context_length - NEW_TOKENS
    if prompt_tokens > limit:
        raise StartupError(f"--prompt-tokens may be at most {limit}, for a max_model_len of {subject.context_length}")


def _suites(subject: Subject, prompt_tokens: int | None) -> list[Suite]:
    """The first suite is for what the model mainly does, and is the one that adapters are checked with."""
    if subject.spec.encoder:
        return [encoder_decoder_suite(subject, prompt_tokens)]
    if not subject.spec.generates:
        return [pooled_suite(subject, prompt_tokens)]
    suites = [decoder_suite(subject, prompt_tokens)]
    if subject.has_tokenizer and subject.has_modules:
        suites.append(pooled_suite(subject, prompt_tokens))
    return suites


def _peft_adapters(subject: Subject, config: ExecutorConfig, report: Report) -> dict[str, Path]:
    adapters = {}
    for name, given in (config.lora or {}).items():
        folder = Path(given).expanduser()
        num_rows = saved_table_rows(folder, subject.spec, config.allow_pickle)
        if num_rows and (num_rows != subject.spec.vocab_size or (folder / TOKENIZER).exists()):
            report.notes.append(f"The adapter {name} has a vocabulary of its own, so it is not compared.")
        elif (folder / "adapter_config.json").exists():
            import_library("peft")  # If it is missing, the user learns so before Headrace runs.
            adapters[name] = folder
        else:
            report.notes.append(f"The adapter {name} is not in PEFT's format, so it is not compared.")
    return adapters


def _run_cases(
    subject: Subject, config: ExecutorConfig, precision: Precision, suites: Sequence[Suite], adapters: Sequence[str]
) -> list[_CaseRun]:
    """Sends the cases together, so that they share batches."""
    asked = [
        (suite, case, adapter)
        for suite in suites
        for adapter in ([None, *adapters] if suite is suites[0] else [None])
        for case in suite.cases
        if precision.is_exact or not case.needs_float32
    ]
    responses: dict[int, Response] = {}
    with Executor(subject.folder, config) as executor:
        for is_last_round in (False, True):
            requests = {
                index: Request(case.prompt, SamplingConfig(**case.options, lora_name=adapter))
                for index, (_, case, adapter) in enumerate(asked)
                if case.runs_last == is_last_round
            }
            request_ids = executor.enqueue_requests(list(requests.values()))
            for index, (response,) in zip(requests, executor.await_responses(request_ids), strict=True):
                responses[index] = response
    return [
        _CaseRun(suite, case, adapter, precision, responses[index])
        for index, (suite, case, adapter) in enumerate(asked)
    ]


def _compare(suite: Suite, case_runs: Sequence[_CaseRun], adapters: Mapping[str, Path]) -> list[Finding]:
    with explained(f"open the model in {suite.library}"):
        model = suite.load().eval()
    findings = []
    for adapter in dict.fromkeys(run.adapter for run in case_runs):
        with _adapted(model, adapters[adapter]) if adapter else contextlib.nullcontext():
            findings += [_finding(model, run) for run in case_runs if run.adapter == adapter]
    return findings


@torch.no_grad()
def _finding(model: Any, case_run: _CaseRun) -> Finding:
    precision = case_run.precision
    name = f"{case_run.case.name}, adapter {case_run.adapter}" if case_run.adapter else case_run.case.name
    if isinstance(case_run.response.error, RequestError):
        verdict = Verdict.INCONCLUSIVE if case_run.case.is_essential else None
        return Finding(precision, name, None, verdict, f"Headrace refuses it ({case_run.response.error})")
    if case_run.response.result is None:
        return Finding(precision, name, None, Verdict.FAIL, f"Headrace failed ({case_run.response.error})")
    try:
        difference = case_run.case.compare(model, case_run.response.result)
    except MismatchError as error:
        return Finding(precision, name, None, Verdict.FAIL, str(error))
    except Exception as error:  # A library reports what it cannot do with errors of many types.
        return Finding(precision, name, None, Verdict.INCONCLUSIVE, f"the library failed ({first_line(error)})")
    return Finding(precision, name, difference, Verdict.PASS if precision.allows(difference) else Verdict.FAIL)


@contextlib.contextmanager
def _adapted(model: torch.nn.Module, folder: Path) -> Iterator[None]:
    """PEFT puts its layers into the model in place, and takes them out again.

    It would also overwrite the embedding and the LM head with those that the adapter has saved, so it gets copies.
    """
    peft = import_library("peft")
    network: Any = next(module for module in model.modules() if isinstance(module, transformers.PreTrainedModel))
    has_tables = not network.config.is_encoder_decoder and network.get_output_embeddings() is not None
    tables = (network.get_input_embeddings(), network.get_output_embeddings()) if has_tables else None
    if tables:
        _set_tables(network, *copy.deepcopy(tables))
    with explained(f"open {folder} in PEFT"):
        adapted = peft.PeftModel.from_pretrained(network, str(folder), torch_device="cpu").eval()
    yield
    adapted.unload()
    if tables:
        _set_tables(network, *tables)


def _set_tables(network: Any, embedding: torch.nn.Module, head: torch.nn.Module) -> None:
    network.set_input_embeddings(embedding)
    network.set_output_embeddings(head)
