"""`lit_optim.generate`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_optim.errors import require, require_positive
from lit_optim.generation.drivers import Driver
from lit_optim.generation.loop import decode
from lit_optim.generation.prompts import Prompts, checked_mask, padded
from lit_optim.generation.sampling import Sampling
from lit_optim.generation.speculation import Draft, Speculator
from lit_optim.hardware.linears import packed_linears
from lit_optim.hardware.randomness import keeping_random_state
from lit_optim.namespaces import kinds

DEFAULT_NEW_TOKENS = 256


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Sequence[int]] | None = None,
    attention_mask: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    context: Mapping[str, Tensor] | None = None,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    num_samples: int = 1,
    stop_tokens: int | Sequence[int] | None = None,
    pad_token: int | None = None,
    stream: Callable[[Tensor], Any] | None = None,
    return_log_probs: bool = False,
    use_cache: bool = True,
    compile: bool = False,
    draft: Any = None,
) -> Any:
    """The new tokens, `(prompts * num_samples, longest answer)`, each row through its stop token.

    Args:
        model: One from `transformers`, a `Decoder`, or a function from tokens to logits.
        input_ids: `(prompts, length)`, or a list of token lists of any lengths.
        attention_mask: Zero on padding, which may be on either side.
        inputs_embeds: `(prompts, length, width)`, in place of `input_ids`.
        context: Tensors with a row for each prompt, for a `Decoder` or a function.
        max_new_tokens: By default 256, or as many as the model's context has room for.
        temperature: 0 is greedy, which is the default unless another argument asks for sampling.
        top_k: Sample among this many likeliest tokens.
        top_p: Then among the fewest that hold this share of the probability.
        seed: By default, each call draws anew. The global generator is neither read nor moved.
        num_samples: Answers for each prompt, in adjacent rows.
        stop_tokens: By default, the model's own. `[]` never stops.
        pad_token: Fills a row after its end. By default the model's, a stop token, or 0.
        stream: Called at each step with that step's token for every row.
        return_log_probs: Return a `Generation`, with the model's unfiltered log-probabilities.
        use_cache: False runs the whole sequence at each step.
        compile: Compile the step. It serves later calls too, with any number of rows above one.
        draft: A smaller model, or a `Draft`, whose guesses the model checks several at a time.
    """
    require_positive(max_new_tokens=max_new_tokens, num_samples=num_samples)
    if temperature is None:
        temperature = float(top_k is not None or top_p is not None or num_samples > 1)
    sampling = Sampling(temperature, top_k, top_p, seed)
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    require(
        (input_ids is None) != (inputs_embeds is None), "Give either input_ids or inputs_embeds."
    )
    driver = driver_for(model)
    stops = stop_list(driver, stop_tokens)
    pad = next(token for token in (pad_token, driver.pad_token, *stops, 0) if token is not None)

    draft = draft if draft is None or isinstance(draft, Draft) else Draft(draft)
    require(
        draft is None or (use_cache and not compile), "A draft needs the cache, and no compile."
    )

    with (
        ready_to_decode(model),
        ready_to_decode(draft.model) if draft else contextlib.nullcontext(),
    ):
        prompts = prepare(driver, tokens, attention_mask, context or {})
        steps = steps_within_limit(driver, prompts, max_new_tokens)
        stepper = draft and Speculator(
            driver, driver_for(draft.model), draft, prompts, steps, sampling
        )
        result = decode(
            driver,
            prompts,
            steps,
            sampling=sampling,
            num_samples=num_samples,
            stop_tokens=stops,
            pad_token=pad,
            watch=None if stream is None else lambda tokens, _: stream(tokens),
            with_log_probs=return_log_probs,
            use_cache=use_cache,
            compile=compile,
            stepper=stepper,
        )
    return result if return_log_probs else result.tokens


def driver_for(model: Any) -> Driver:
    model = getattr(model, "_orig_mod", model)  # under `torch.compile`
    if "PeftModel" in kinds(model) and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()  # its adapters are inside
    if "PreTrainedModel" not in kinds(model):
        return Driver(model)
    from lit_optim.generation import huggingface

    seq2seq = model.config.is_encoder_decoder
    return (huggingface.EncoderDecoder if seq2seq else huggingface.Causal)(model)


def stop_list(driver: Driver, given: int | Sequence[int] | None) -> list[int]:
    return torch.as_tensor(driver.stop_tokens if given is None else given).flatten().tolist()


def prepare(
    driver: Driver, tokens: Any, mask: Tensor | None, context: Mapping[str, Tensor]
) -> Prompts:
    """Check the prompts, and put them on the model's device."""
    if not isinstance(tokens, Tensor):
        require(
            not any(isinstance(row, str) for row in tokens),
            "Prompts must be token ids. Tokenize the text first.",
        )
        tokens, real = padded(tokens)
        mask = real if mask is None else padded(list(mask))[0]
    mask = checked_mask(tokens, mask, context)
    device = next(_module_of(driver.model).parameters(), tokens).device
    tokens = tokens.to(device, tokens.dtype if tokens.is_floating_point() else torch.long)
    return driver.prepare(tokens, mask.to(device), {k: v.to(device) for k, v in context.items()})


def steps_within_limit(
    driver: Driver, prompts: Prompts, wanted: int | None, most: int = DEFAULT_NEW_TOKENS
) -> int:
    """`wanted` exactly, or else as many as fit, up to `most`."""
    if driver.limit is None:
        return wanted or most
    length = prompts.tokens.shape[1]
    room = driver.limit - length + 1  # the last new token is not fed back
    problem = f"A prompt has {length} tokens, and the model's context limit is {driver.limit}"
    require(room > 0, f"{problem}. Shorten the prompt.")
    require((wanted or 0) <= room, f"{problem}. Lower max_new_tokens from {wanted} to {room}.")
    return wanted or min(room, most)


@contextlib.contextmanager
def ready_to_decode(model: Any) -> Iterator[None]:
    """Eval mode, no gradients and fast linear layers. All is as before afterwards."""
    module = _module_of(model)
    modes = [(part, part.training) for part in module.modules()]
    device = next(module.parameters(), torch.empty(0)).device
    threads = torch.get_num_threads()
    try:
        if getattr(model, "has_own_threads", False):  # torch's idle ones would spin on their cores
            torch.set_num_threads(1)
        if any(training for _, training in modes):
            module.eval()
        with torch.no_grad(), keeping_random_state(device), packed_linears(module):
            yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for part, training in modes:  # parents first
            if part.training != training:
                part.train(training)


def _module_of(model: Any) -> nn.Module:
    owner = getattr(model, "__self__", model)
    return owner if isinstance(owner, nn.Module) else nn.Module()
