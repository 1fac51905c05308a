"""Prints the log-probabilities that peft gives to each token but the first.

peft_logprobs.py ADAPTER IDS_AS_JSON
"""

import json
import sys

import torch
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = torch.tensor(json.loads(sys.argv[2]))
logits = model(ids[None]).logits[0, :-1]  # [tokens - 1, vocabulary]
logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]  # [tokens - 1]
print(json.dumps(logprobs.tolist()))
