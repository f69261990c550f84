"""A loaded model and its engine. JAX and the model code are imported here, and late, to keep --help quick."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jax_sampling._util.reprs import plural
from jax_sampling.cli import progress
from jax_sampling.cli.beams import BeamOptions
from jax_sampling.cli.messages import report
from jax_sampling.cli.options import ModelOptions
from jax_sampling.cli.requests import ParsedRequest
from jax_sampling.params import OutputKind, SamplingParams, sources

if TYPE_CHECKING:
    from jax_sampling.engine import Drafter, RequestOutput
    from jax_sampling_models import Model


def is_out_of_device_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def use_compilation_cache() -> None:
    """Keeps everything that is compiled in the user's cache folder, unless JAX has a folder already."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax-sampling", "xla")
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError) as error:
            report("warning: compiling without a cache", error)
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _model_defaults(model: "Model", has_beam_width: bool) -> dict[str, Any]:
    given = sources.given(model.generation_config, "generation_config.json")
    if has_beam_width:
        given.pop("num_beams", None)
    try:
        params = SamplingParams.from_generation_config({"eos_token_id": model.eos_token_ids, **given})
    except (TypeError, ValueError) as error:
        raise ValueError(f"generation_config.json: {error} (--no-model-defaults skips it)") from None
    # The engine has the EOS ids already. As stop ids they would defeat --ignore-eos.
    stop_ids = [token_id for token_id in params.stop_token_ids if token_id not in model.eos_token_ids]
    return params.replace(stop_token_ids=stop_ids).changed()


class Session:
    def __init__(self, options: ModelOptions, max_batch_size: int, *, has_beam_width: bool = False) -> None:
        self._options = options
        with progress.loading(options.model):
            self._load(max_batch_size, has_beam_width)

    def _load(self, max_batch_size: int, has_beam_width: bool) -> None:
        use_compilation_cache()
        from jax_sampling.engine import Engine
        from jax_sampling.ops.backends.registry import prepare_backend
        from jax_sampling_models import load

        options = self._options
        prepare_backend(options.backend)  # A wrong one should not wait for the model to load.
        model = load(options.model, options.dtype, options.revision)
        self.tokenizer = model.tokenizer
        self._defaults = _model_defaults(model, has_beam_width) if options.model_defaults else {}
        self._generation_config = model.generation_config if options.model_defaults else {}
        self._draft_model = None if options.draft_model is None else load(options.draft_model, options.dtype)
        self._new_engine = functools.partial(
            Engine,
            model,
            max_batch_size,
            max_length=options.max_length,
            max_logprobs=options.max_logprobs,
            max_kept=options.max_kept,
            logprobs_mode=options.logprobs_mode,
            backend=options.backend,
        )
        self._start_engine()

    def restart(self) -> None:
        """Drops every request with its engine, which may be unable to end the one that made it fail."""
        with contextlib.suppress(Exception):
            self.engine.close()
        self._start_engine()

    def _start_engine(self) -> None:
        self.engine = self._new_engine(drafter=self._drafter())

    def _drafter(self) -> "Drafter | None":
        from jax_sampling.engine import ModelDrafter, NgramDrafter

        options = self._options
        num_tokens = options.draft_tokens or 4
        if self._draft_model is not None:
            return ModelDrafter(self._draft_model, num_tokens=num_tokens)
        return NgramDrafter(num_tokens=num_tokens) if options.ngram_drafts else None

    def add(self, request_id: str, request: ParsedRequest, output_kind: OutputKind) -> SamplingParams:
        params = SamplingParams.from_dict({**self._defaults, **request.fields}, output_kind=output_kind)
        self.engine.add_request(request_id, self._prompt(request), params, controller=request.grammar)
        return params

    def beam_search(
        self, request: ParsedRequest, beams: BeamOptions
    ) -> tuple[SamplingParams, "RequestOutput"]:
        """The best `n` beams."""
        params = SamplingParams.from_dict({**self._defaults, **request.fields})
        arguments = beams.arguments(self._generation_config)
        if params.n > arguments["beam_width"]:
            raise ValueError(f"--n must be at most --beam-width, {beams.beam_width}, got {params.n}")
        (result,) = self.engine.beam_search(
            [self._prompt(request)], params=params.replace(n=1), controller=request.grammar, **arguments
        )
        return params, dataclasses.replace(result, outputs=result.outputs[: params.n])

    def _prompt(self, request: ParsedRequest) -> Any:
        from jax_sampling.engine.errors import ChatTemplateError

        messages = request.messages
        if messages is None:
            if request.is_raw or not (self._options.chat and isinstance(request.prompt, str)):
                if request.template_arguments.keys() - {"tools"}:  # Tools still have their grammar.
                    raise ValueError("chat_template_kwargs needs the chat template, which this prompt skips")
                return request.prompt
            messages = [{"role": "user", "content": request.prompt}]
        if self._options.system is not None and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": self._options.system}, *messages]
        try:
            return self.engine.encode_chat(messages, **request.template_arguments)
        except ChatTemplateError as error:
            if request.messages is None:
                raise ValueError(f"{error} (--raw sends the prompt as it is)") from None
            raise

    def close(self) -> None:
        statistics = self.engine.statistics
        if self._options.stats and (count := statistics.generated_tokens):
            rate = statistics.acceptance_rate
            speed = f"{count} {plural('token', count)}, {statistics.tokens_per_second:.1f} a second"
            report("statistics", speed if rate is None else f"{speed}, {rate:.0%} of drafts accepted")
        self.engine.close()
