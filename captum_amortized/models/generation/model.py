"""A language model that answers prompts, or chooses among labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from captum_amortized.core.arguments import CaptumArgs
from captum_amortized.core.batch import ATTENTION, GRADIENTS, TokenStates
from captum_amortized.core.features import Features, Tensors
from captum_amortized.core.model import (
    Costs,
    Layers,
    Rows,
    Sample,
    Saved,
    Wrapper,
    setting,
)
from captum_amortized.core.modules import (
    calling,
    is_bare_transformer,
    is_pipeline,
    is_quantized,
    name_of,
    spread_layers,
    transformer_in,
    uncompiled,
)
from captum_amortized.core.reference import N_CHECKED, OwnCall, custom_steps, read_ids
from captum_amortized.errors import NoGradientError, check_choice, check_count
from captum_amortized.models.generation.answering import (
    Answerer,
    Labels,
    end_ids,
    pipeline_settings,
    start_ids,
)
from captum_amortized.models.generation.encoding import PromptEncoder
from captum_amortized.models.generation.features import (
    NO_TOKEN,
    AnswerFeatures,
    Prompt,
    PromptBatch,
    as_prompt,
    captum_prompts,
    overlaps,
)
from captum_amortized.models.generation.runner import (
    CausalRunner,
    EncoderDecoderRunner,
    Query,
)
from captum_amortized.models.generation.template import Template
from captum_amortized.text.callables import input_embedding, position_limit
from captum_amortized.text.encoding import DELETED, TextBatch
from captum_amortized.text.model import PROBES, TextModel
from captum_amortized.text.spans import WORD_RULE, Splitter

# The limit of a model that names none, and whose attention needs quadratic memory, as T5's does.
_MOST_QUADRATIC_TOKENS = 4096
_N_PROBES = 4
# A fit caches attention for every answer token, so it trains on the start of a longer answer.
_LONGEST_TRAINING_ANSWER = 48
_SMALLEST_ATTENTION = 1e-6
# Lower than an encoder's, since only the last tokens see the gates.
_GATE_LEVEL = 0.03


class LanguageModel(Wrapper, nn.Module):
    """A language model that answers a :class:`Prompt` or a chat, explained by its context.

    What is explained is the answer's log-probability. With ``labels`` the model is a classifier
    instead. A removed feature is deleted from the context; the template and the question stay. The
    model always runs in evaluation mode. Neither it nor the tokenizer is changed.

    Args:
        model: A causal or encoder-decoder model, which may have LoRA adapters, or a
            text-generation pipeline.
        tokenizer: The model's fast tokenizer. A pipeline brings its own.
        template: The prompt, with ``{context}`` and optionally ``{question}`` in it. Other braces
            are plain text. The default labels the two, one after the other.
        labels: The words that a prompted classifier answers with. Their probabilities among
            themselves are those of the classes.
        granularity: ``"sentence"``, ``"document"``, ``"word"``, ``"token"``, or a function from a
            context to its features' ``(start, end)`` character spans.
        chat: Whether the filled template is a user's turn in the tokenizer's chat template. By
            default it is, if the tokenizer has one.
        system: The system message, unless a chat has its own.
        max_new_tokens: The longest answer to generate. The default is the pipeline's, or else 64.
            Answers are never sampled; to explain a sampled one, put it in the prompt.
        thought: What a reasoning model's thought is. As part of the ``"answer"``, claims are traced
            through it to the context. As ``"features"``, they are traced to its sentences.
    """

    _explained: "GenerationModel"
    granularity: str | Splitter = setting("granularity", "What a feature is.")
    labels: tuple[str, ...] | None = setting("labels", "The classes of a prompted classifier.")

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        template: str | None = None,
        labels: Sequence[str] | None = None,
        granularity: str | Splitter = "sentence",
        chat: bool | None = None,
        system: str | None = None,
        max_new_tokens: int | None = None,
        thought: str = "answer",
    ) -> None:
        prompt = {"template": template, "chat": chat, "system": system, "labels": labels}
        given = prompt | {"granularity": granularity, "max_new_tokens": max_new_tokens}
        super().__init__(GenerationModel, model, tokenizer, **given, thought=thought)

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self._explained.info.tokenizer

    def answer(self, prompts: Iterable[Any]) -> list[Prompt]:
        """Return the prompts, with the model's answer in each one that has none."""
        if self.labels is not None:
            raise ValueError("A LanguageModel with labels classifies, and writes no answers.")
        return list(self._explained.choose_focus(self._explained.all_rows(prompts))[0])

    def encode(self, prompts: Iterable[Any]) -> TextBatch:
        """Tokenize prompts for Captum's methods, on the model's device. Open ones are answered."""
        return self._explained.batch_of(prompts)

    def forward(
        self, inputs: Tensor, attention_mask: Tensor, answer_ids: Tensor | None = None
    ) -> Tensor:
        """Return the answers' ``(B, 1)`` log-probabilities, or the labels' ``(B, C)``.

        Args:
            inputs: The prompts' token ids, some of which may come from ``batch.baselines``.
            attention_mask: 1 for tokens and 0 for padding.
            answer_ids: The answers' token ids. A prompted classifier takes none.
        """
        if inputs.is_floating_point():
            raise TypeError("A LanguageModel reads token ids, so it has no gradients to offer.")
        found = self._explained.call(inputs, attention_mask, answer_ids)
        return found if self.labels else found.sum(dim=1, keepdim=True)


class GenerationModel(TextModel):
    """Its output is the sum of the answer's log-probabilities, or those of the labels as logits."""

    kind = "prompt"
    wrapper = LanguageModel

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        template: str | None = None,
        labels: Sequence[str] | None = None,
        granularity: str | Splitter = "sentence",
        chat: bool | None = None,
        system: str | None = None,
        max_new_tokens: int | None = None,
        thought: str = "answer",
        word_rule: int = WORD_RULE,
    ) -> None:
        is_generator = is_pipeline(model) and model.task == "text-generation"
        module, options = (model.model, pipeline_settings(model)) if is_generator else (model, {})
        tokenizer = model.tokenizer if is_generator and tokenizer is None else tokenizer
        if max_new_tokens is not None:
            options["max_new_tokens"] = check_count("max_new_tokens", max_new_tokens)
        check_choice("thought", thought, ("answer", "features"))
        _check_model(module := uncompiled(module), tokenizer)
        text = Template.checked(template, chat, system, tokenizer)
        text = _following(model._preprocess_params, text) if is_generator else text

        inner = transformer_in(module)
        config, is_causal = inner.config.get_text_config(), not inner.config.is_encoder_decoder
        facts = {
            "name": name_of(inner),
            "wrapped": module,
            "modules": [module],
            "tokenizer": tokenizer,
        }
        facts |= _facts(inner, labels) | {"shares_prefixes": True}
        super().__init__(
            model,
            facts,
            template=text.text,
            labels=facts["output_names"] if labels is not None else None,
            granularity=granularity,
            chat=text.is_chat,
            system=system,
            max_new_tokens=options.get("max_new_tokens"),
            thought=thought,
            word_rule=word_rule,
        )
        if (limit := position_limit(inner)) is None and hasattr(config, "num_attention_heads"):
            limit = _MOST_QUADRATIC_TOKENS
        ends = end_ids(inner, tokenizer, options)
        start = [] if is_causal else start_ids(inner, options)[: None if word_rule >= 3 else 1]
        self._runner = CausalRunner(module) if is_causal else EncoderDecoderRunner(module, start)
        if self._runner.has_gates and not is_quantized([module]):
            layers = self.info.hidden_layers + (GRADIENTS,) * (labels is None)
            self.info = replace(self.info, gate_level=_GATE_LEVEL, hidden_layers=layers)
        self._encoder = encoder = PromptEncoder(
            tokenizer,
            text,
            granularity,
            limit,
            ends,
            start,
            word_rule,
            is_causal and thought == "features",
        )
        self._answerer = Answerer(self._runner, encoder, ends, options)
        self._labels = (
            None if labels is None else Labels(labels, encoder.label_ids, ending=word_rule >= 3)
        )
        self._label_length = self._labels.length if self._labels else None

    @classmethod
    def accepts(cls, model: Any, tokenizer: Any, sample: Any) -> bool:
        is_generator = is_pipeline(model) and model.task == "text-generation"
        return is_generator or (is_bare_transformer(model) and _can_generate(model))

    @classmethod
    def load(cls, model: Any, tokenizer: Any, saved: Saved) -> Self:
        settings = dict(saved.settings)
        if isinstance(model, LanguageModel) or is_pipeline(model):
            del settings["max_new_tokens"]  # An explainer serves answers of any length.
            settings.pop("thought", None)
        return super().load(model, tokenizer, Saved(settings, {}))

    def checked(self, item: Any) -> Prompt:
        prompt = as_prompt(item)
        if self._labels is not None and prompt.answer is not None:
            raise ValueError(
                f"A prompted classifier takes no answer; got {prompt.answer!r:.40}. To explain a "
                "label other than the predicted one, pass it as target."
            )
        return self._encoder.check(prompt, self._label_length)

    def bind(self, inputs: Any, *arguments: Any, **_: Any) -> tuple[Self, Rows]:
        rows = self.all_rows(inputs)  # A prompt's columns have fixed names.
        return super().bind(rows, *arguments)

    def call(self, ids: Tensor, attention: Tensor, answer_ids: Tensor | None) -> Tensor:
        """Return the ``(B, T)`` log-probabilities of the answers' tokens, or the labels' ones."""
        prompts = self._remaining(ids, attention)
        if self._labels is not None:
            results = self._runner(self._labels.queries(prompts), len(ids))
            return self._labels.logits(results).to(ids.device)
        if answer_ids is None:
            raise ValueError("answer_ids is missing. Pass batch.additional_forward_args.")
        results = self._runner(_answer_queries(prompts, answer_ids), len(ids))
        return _padded_to([x.log_probabilities for x in results], answer_ids)

    def predict(self, features: Features, keep: Tensor | None = None) -> Tensor:
        answers = features.args[3] if self._labels is None else None
        if keep is None or not keep.is_floating_point():
            return self.call(features.remove(keep)[0], features.args[0], answers)
        results, labels = [], self._labels
        for row, gates in enumerate(keep):
            one = features.take(torch.tensor([row]))
            prompts = self._remaining(one.inputs[0], one.args[0])
            for query in (
                labels.queries(prompts) if labels else _answer_queries(prompts, one.args[3])
            ):
                [query], size = _with_groups([query], one), len(query.stem) + 1
                own = F.pad(gates.expand(size, -1) if labels else gates[:size], (0, 1), value=1)
                results.append(self._runner.with_gates(query, own[:, query.groups]))
        if labels is not None:
            return labels.logits(results).to(features.device)
        return _padded_to([x.log_probabilities for x in results], features.args[3])

    def check(self, rows: Rows | None, sample: Sample | None = None) -> Iterator[OwnCall]:
        """Compare a pipeline's tokens. If it has steps of its own, compare an answer too."""
        from transformers.utils.chat_template_utils import Chat

        if (pipeline := self._pipeline) is None:
            return
        template = self._encoder.template
        plain = [x for x in islice(rows or (), N_CHECKED) if x.chat is None]
        for prompt in plain or [Prompt(PROBES[0], "Why?" * template.has_question)]:
            given: Any = template.for_pipeline(prompt)
            asked = Chat(given) if template.is_chat else given
            if (
                ids := read_ids(pipeline.preprocess(asked, **pipeline._preprocess_params))
            ) is not None:
                yield OwnCall(pipeline, given, ids, torch.tensor(self._encoder.prompt_ids(prompt)))
        if self._labels is None and set(custom_steps(pipeline)) - {"preprocess"}:
            [ours] = self._answerer([prompt])
            length = self._answerer.most_new_tokens(len(self._encoder.prompt_ids(prompt)))
            with calling(self.modules):
                [own] = pipeline(
                    given, return_full_text=False, do_sample=False, max_new_tokens=length
                )
            yield OwnCall(
                pipeline, given, [(own["generated_text"].strip(), 1)], [(ours.answer or "", 1)]
            )

    def read(self, features: Features, layers: Layers) -> tuple[Tensor, Tensor]:
        if self._labels is None:
            if GRADIENTS in layers and GRADIENTS not in self.info.hidden_layers:
                raise NoGradientError("it can only be queried, and this explainer reads them")
            return self._read_answers(features, GRADIENTS in layers)
        return self._read_labels(self._labels, features, layers)

    def embed(self, features: Features) -> Tensor:
        assert self.info.embedding is not None
        means = features.pool((self.info.embedding(features.inputs[0]).float(),))
        return F.layer_norm(means, means.shape[2:])

    def costs(self, features: Features) -> Costs:
        costs = super().costs(features)
        if self._labels is not None:
            return costs
        return costs._replace(whole=costs.whole + (features.args[3] != NO_TOKEN).sum(dim=1).cpu())

    def crop(self, features: Features, count: int) -> tuple[Tensor, Features] | None:
        if not isinstance(features, AnswerFeatures):
            return super().crop(features, count)
        if features.n_output_tokens <= _LONGEST_TRAINING_ANSWER:
            return None
        starts = features.args[3][:, :_LONGEST_TRAINING_ANSWER]
        return torch.arange(len(features)), replace(features, args=(*features.args[:3], starts))

    def from_captum(self, inputs: Tensors, args: CaptumArgs) -> Features:
        return captum_prompts(inputs, args, only_deletion=self._is_bound)

    def to_captum(
        self, features: Features, *, continuous: bool, deleting: bool
    ) -> tuple[Tensors, Tensors, tuple[Any, ...]]:
        if continuous or not deleting:
            raise TypeError("A LanguageModel works only with methods that delete features.")
        return features.inputs, features.baselines, (features.args[0], (*features.args, None)[3])

    def probes(self, sample: Features) -> Saved:
        return Saved({"texts": list(PROBES[: 2 * _N_PROBES])}, {})

    def encode_probes(self, probes: Saved) -> Features:
        """Return prompts of two texts each, outside any chat, which might hold today's date."""
        texts, labels = probes.settings["texts"], self._labels
        pairs = zip(texts[::2], texts[1::2], strict=True)
        prompts = [Prompt(text, answer=None if labels else answer) for text, answer in pairs]
        batch = self._encoder.without_template().encode(prompts, self._label_length)
        return batch.to_features()

    def _lacks_focus(self, row: Prompt) -> bool:
        return row.answer is None

    def _with_focus(self, rows: list[Prompt]) -> list[Prompt]:
        return self._answerer(rows)

    def _tokenize(self, texts: Sequence[Any]) -> tuple[PromptBatch, Features]:
        batch = self._encoder.encode(texts, self._label_length)
        # An empty document is a feature with no token to remove.
        return batch, replace(batch.to_features(), skips_baselines=self._encoder.rule >= 3)

    def _remaining(self, ids: Tensor, attention: Tensor) -> list[Tensor]:
        """Return each row's ids on the CPU, without padding and deleted tokens."""
        is_kept = (attention.bool() & (ids != DELETED)).cpu()
        rows = (row[kept] for row, kept in zip(ids.cpu(), is_kept, strict=True))
        return [row if len(row) else torch.tensor([self._encoder.lone_id()]) for row in rows]

    def _read_answers(self, features: Features, with_gradients: bool) -> tuple[Tensor, Tensor]:
        """Run each prompt with its context and without, and read the heads in the first."""
        (ids,), (baselines,), attention = features.inputs, features.baselines, features.args[0]
        answers = features.args[3]
        whole, empty = (
            _answer_queries(self._remaining(x, attention), answers) for x in (ids, baselines)
        )
        whole = _with_groups(whole, features)
        results = [self._runner.with_gradients(x) for x in whole] if with_gradients else []
        results += self._runner([*whole[len(results) :], *empty], len(features))
        values = _padded_to([x.log_probabilities for x in results], answers.repeat(2, 1)).chunk(2)
        spelling, links = cache(self._encoder.spelling), []
        for query, result in zip(whole, results, strict=False):
            assert query.groups is not None
            assert result.attention is not None
            answer = torch.cat([query.stem, query.endings])
            parts = [result.attention, overlaps(query.prompt, query.groups, answer, spelling)]
            if (slopes := result.gradients) is not None:
                total = slopes.sum(dim=2, keepdim=True)
                parts += [x.relu() for x in (slopes, -slopes, total, -total)]
            own = torch.cat([x.to(ids.device) for x in parts], dim=2)
            missing = (answers.shape[1] - len(answer), features.valid.shape[1] - len(own))
            links.append(F.pad(own, (0, 0, 0, missing[0], 0, missing[1])))
        states = TokenStates(torch.stack(links), values[0], values[1], answers != NO_TOKEN)
        return states.whole.sum(dim=1, keepdim=True), states.packed()

    def _read_labels(
        self, labels: Labels, features: Features, layers: Layers
    ) -> tuple[Tensor, Tensor]:
        """Return the features' hidden states, and the attention that they get before the label."""
        queries = labels.queries(self._remaining(features.inputs[0], features.args[0]))
        firsts = slice(None, None, labels.n_queries)
        queries[firsts] = _with_groups(queries[firsts], features)
        results = self._runner(queries, len(features), [int(layer) for layer in layers])
        states = []
        for result in results[firsts]:
            assert result.attention is not None
            attention = result.attention[:, 0].clamp(min=_SMALLEST_ATTENTION).log()
            parts = [F.layer_norm(x, x.shape[1:]) for x in result.states]
            states.append(torch.cat([*parts, (attention - attention.mean(dim=0)) / 2], dim=1))
        padded = pad_sequence(states, batch_first=True).to(features.device)
        padded = F.pad(padded, (0, 0, 0, features.valid.shape[1] - padded.shape[1]))
        return labels.logits(results).to(features.device), padded


def _facts(inner: Any, labels: Sequence[str] | None) -> dict[str, Any]:
    """Return the fields of ``ModelInfo`` that differ between answers and labels."""
    if labels is None:
        return {
            "output_kind": "score",
            "output_names": ("log-probability",),
            "layout": "per_token",
            "hidden_layers": (ATTENTION,),
            "has_focus": True,
            "is_per_token": True,
        }
    return {
        "output_kind": "logits",
        "output_names": tuple(labels),
        "hidden_layers": spread_layers(inner.config.get_text_config().num_hidden_layers),
        "embedding": input_embedding(inner),
        "offers_embeddings": True,
    }


def _with_groups(queries: Sequence[Query], features: Features) -> list[Query]:
    """Mark one query for each example as one whose features are to be read."""
    is_read = (features.args[0].bool() & (features.inputs[0] != DELETED)).cpu()
    rows = zip(queries, features.groups[0].cpu(), is_read, strict=True)
    return [query._replace(groups=groups[kept]) for query, groups, kept in rows]


def _answer_queries(prompts: Sequence[Tensor], answer_ids: Tensor) -> list[Query]:
    """Return a query for each prompt's answer."""
    answers = (row[row != NO_TOKEN] for row in answer_ids.cpu())
    return [Query(x, answer[:-1], answer[-1:]) for x, answer in zip(prompts, answers, strict=True)]


def _padded_to(values: list[Tensor], answer_ids: Tensor) -> Tensor:
    """Return one value for each answer token in the shape of ``answer_ids``, padded with 0."""
    padded = pad_sequence(values, batch_first=True).to(answer_ids.device)
    return nn.functional.pad(padded, (0, answer_ids.shape[1] - padded.shape[1]))


def _can_generate(model: object) -> bool:
    """Whether ``model`` is a transformers model with a language-modelling head, or wraps one."""
    inner = transformer_in(model) if isinstance(model, nn.Module) else None
    return inner is not None and inner.can_generate() and inner.main_input_name == "input_ids"


def _check_model(model: Any, tokenizer: Any) -> None:
    if not _can_generate(model):
        raise TypeError(
            "model must be a text-generation pipeline, or be loaded with AutoModelForCausalLM or "
            f"AutoModelForSeq2SeqLM; got {type(model).__name__}."
        )
    if tokenizer is None:
        raise ValueError("A Hugging Face model needs its tokenizer: pass tokenizer=...")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError("Adapters that add virtual tokens are not supported. LoRA is.")


def _following(given: Mapping[str, Any], template: Template) -> Template:
    """Return the template with a pipeline's settings for rendering and tokenizing."""
    if given.get("prefix"):
        raise ValueError("The pipeline has a prefix. Put that text in template instead.")
    options = {name: given[name] for name in ("tools", "documents") if name in given}
    options |= given.get("tokenizer_encode_kwargs") or {}
    adds_special = options.pop("add_special_tokens", given.get("add_special_tokens", True))
    return replace(template, options=options, adds_special=adds_special)
