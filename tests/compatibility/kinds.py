"""The further models and inputs of format 2. Changing one would invalidate the recorded scores."""

import tempfile
from decimal import Decimal

import numpy as np
import pandas as pd
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from captum_amortized import Entity, Prompt
from tests.compatibility.models import SIZES, TEXTS, waves, with_fixed_weights

_SENTENCES = [
    "Acme Inc. made a lovely film.",
    "See Fig. 2 for the plot.",
    "Notes:\n1. The cast was awful.\n2. The story is superb.",
    "Dr. Lee, J. Doe et al. saw No. 5 at 3 p.m. on Jan. 4 in the U.S. and left.",
    "Was it dreary? It isn't!",
    "Write to ann@example.com or see https://example.com/a?b=1 #superb.",
    "The scene was overlong.",
]
#: Three sentences or lists each. The first three inputs hold all of them.
DOCUMENTS = [[_SENTENCES[(3 * i + j * (1 + i // 7)) % 7] for j in range(3)] for i in range(40)]
PASSAGES = [" ".join(parts) for parts in DOCUMENTS]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
#: Each text has a word that no other has.
RARE_TEXTS = [f"{text} zq{chr(97 + i % 26)}{chr(97 + i // 26)}" for i, text in enumerate(TEXTS)]


def _second_word(text):
    first, second, *_ = text.split()
    return len(first) + 1, len(first) + 1 + len(second)


ENTITIES = [Entity(text, *_second_word(text)) for text in TEXTS]
ANSWERS = [Entity(pair, *_second_word(pair[1])) for pair in PAIRS]


def prompts(contexts, *, answered=True):
    """A question about each context, with or without an answer."""
    answers = ("a lovely film", "awful", "quite dreary. The plot") if answered else (None,) * 3
    return [Prompt(x, "How was it?", answers[i % 3]) for i, x in enumerate(contexts)]


def rate_strings(texts):
    """Two logits for each string, which every word changes. They are exact fractions."""
    totals = [sum(sum(word.encode()) % 17 - 8 for word in text.split()) / 8 for text in texts]
    return [[-total, total] for total in totals]


#: The first three rows hold the rare categories, and each row has an address of its own.
CUSTOMERS = pd.DataFrame(
    {
        "age": [20 + 7 * i % 45 for i in range(40)],
        "plan": pd.Categorical(["trial", "plus", "legacy", *["basic", "plus"] * 18, "basic"]),
        "town": ["Ayr", "Wick", None, *["Ayr", "Ely", "Ayr"] * 12, "Ely"],
        "email": [f"user{i}@example.com" for i in range(40)],
        "note": [TEXTS[i % 5] for i in range(40)],
        "balance": [Decimal(37 * i % 101) / 4 for i in range(40)],
        "is_new": [i % 3 == 0 for i in range(40)],
    }
)


class Churn:
    """An estimator that reads every column of ``CUSTOMERS``."""

    classes_ = ("stays", "leaves")

    def predict_proba(self, frame):
        logits = frame["age"].to_numpy(float) / 30 - frame["balance"].to_numpy(float) / 10
        logits += frame["is_new"].to_numpy(float)
        for name in ("plan", "town", "email", "note"):
            logits += [
                sum(x.encode()) % 7 / 3 - 1 if isinstance(x, str) else 0 for x in frame[name]
            ]
        share = 1 / (1 + np.exp(-logits))
        return np.stack([1 - share, share], axis=1)


IDS = (10 * waves(40, 6)).abs().long() + 1


def rate_ids(ids):
    """Three logits for each row of ``IDS``."""
    return waves(11, 3)[ids].sum(dim=1)


def module(*layers):
    """These layers in a row."""
    return with_fixed_weights(torch.nn.Sequential(*layers))


def resnet():
    """A convolutional classifier of images."""
    config = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 4], depths=[1, 1], layer_type="basic"
    )
    model = with_fixed_weights(hf.ResNetForImageClassification(config))
    for weights in model.parameters():
        weights.data /= 2 if weights.dim() == 4 else 1
    return model


def encoder(auto_class=hf.AutoModelForSequenceClassification, labels=None, **settings):
    """A tiny BERT with this head, and a tokenizer that spells the words which ``TEXTS`` lack."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    words = {*" ".join(TEXTS).split(), *letters, *(f"##{x}" for x in letters), *".,:?!'@/=#"}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    settings = {"hidden_size": 8, "num_attention_heads": 2} | settings
    if labels:
        settings |= {"id2label": dict(enumerate(labels)), "label2id": _numbered(labels)}
    config = hf.BertConfig(vocab_size=len(words), max_position_embeddings=192, **SIZES | settings)
    return _varied(auto_class.from_config(config)), hf.BertTokenizer(_numbered(words))


def sentence_encoder():
    """A ``SentenceTransformer`` with mean pooling."""
    from sentence_transformers import SentenceTransformer

    with tempfile.TemporaryDirectory() as folder:
        for part in encoder(hf.AutoModel):
            part.save_pretrained(folder)
        return SentenceTransformer(folder, device="cpu")


_CHAT = (
    "{% for m in messages %}<s>{{ m['role'] }}\n{{ m['content'] | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def llama(*, chat=False):
    """A causal language model and its tokenizer."""
    tokenizer = _byte_tokenizer("<s> $A", chat_template=_CHAT if chat else None)
    sizes = SIZES | {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    return _varied(hf.LlamaForCausalLM(config)), tokenizer


def t5():
    """An encoder-decoder language model and its tokenizer."""
    tokenizer = _byte_tokenizer("$A </s>")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    return _varied(hf.T5ForConditionalGeneration(config)), tokenizer


def _byte_tokenizer(form, **options):
    """Each word of the prompts is a token, and other words are spelt in bytes."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    text = " ".join([*_SENTENCES, *TEXTS, "Context Question Answer How was it"])
    words = {word for word, _ in splitter.pre_tokenize_str(text)}
    words |= {word.lstrip("Ġ") for word in words} | set(splitter.alphabet())
    vocabulary = _numbered(["<s>", "</s>", *sorted(words - {""})])
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single=form, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options
    )


def _varied(model):
    """Fixed weights, scaled so that neither biases nor sharp attention drown out the input."""
    for layer in with_fixed_weights(model).modules():
        if isinstance(layer, torch.nn.Linear):
            # Reversed, because rows that equal the embeddings' would saturate the layer.
            layer.weight.data = layer.weight.data.flip(1) * 1.5 / layer.in_features**0.5
        elif type(layer).__name__.endswith("Norm"):
            layer.weight.data.fill_(1)
        if isinstance(getattr(layer, "bias", None), torch.Tensor):
            layer.bias.data /= 8
    return model


def _numbered(names):
    return {name: i for i, name in enumerate(names)}
