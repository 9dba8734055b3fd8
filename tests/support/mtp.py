"""An oracle for the MTP head, made of transformers' own modules. transformers itself drops the head's tensors."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.kernels.formats import ROUNDED_FORMATS


class Head(nn.Module):
    """Its parameters have the names of a checkpoint's, less `mtp.`."""

    def __init__(self, text_model):
        super().__init__()
        config, norm = text_model.config, type(text_model.norm)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([type(text_model.layers[0])(config, config.layer_types.index("full_attention"))])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (norm(config.hidden_size) for _ in range(3))

    def forward(self, text_model, hidden, next_ids):
        embedded = self.pre_fc_norm_embedding(text_model.embed_tokens(torch.tensor([next_ids])))
        x = self.fc(torch.cat((embedded, self.pre_fc_norm_hidden(hidden)), -1))
        rotary = text_model.rotary_emb(x, torch.arange(len(next_ids)).expand(3, 1, -1))
        mask = torch.full((len(next_ids),) * 2, -torch.inf, dtype=x.dtype).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=rotary, attention_mask=mask))


def add_head(folder, head):
    """Add a head's tensors to a checkpoint of one file."""
    file = Path(folder, "model.safetensors")
    save_file(load_file(file) | {f"mtp.{name}": it for name, it in head.state_dict().items()}, file, {"format": "pt"})


class Oracle:
    """The head's logits, with the LM head rounded to FP8 as kogtune's copy is."""

    def __init__(self, folder, dtype):
        options = {"dtype": dtype, "experts_implementation": "eager", "attn_implementation": "eager"}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        self._text, self._head = model.model, Head(model.model).to(dtype)
        stored = load_file(Path(folder, "model.safetensors"))
        self._head.load_state_dict({name[4:]: it for name, it in stored.items() if name.startswith("mtp.")})
        self._lm_head = round_to_nearest(model.lm_head.weight.detach(), ROUNDED_FORMATS["fp8"]).dequantize().to(dtype)

    @torch.no_grad()
    def logits(self, token_ids, drafts=()):
        """Return the guess at the token after each of `token_ids[1:]`, and then after each of `drafts`."""
        hidden = self._text(torch.tensor([token_ids[:-1]])).last_hidden_state
        outputs = self._head(self._text, hidden, token_ids[1:])
        for count in range(1, len(drafts) + 1):
            hidden = torch.cat((hidden, outputs[:, -1:]), 1)
            outputs = self._head(self._text, hidden, [*token_ids[1:], *drafts[:count]])
        return (outputs[0] @ self._lm_head.T).float()


def oracle_logits(folder, token_ids, dtype, device="cpu"):
    """This is a `reference` for `Rule`."""
    return Oracle(folder, dtype).logits(token_ids)
