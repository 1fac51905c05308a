"""A stand-in for vLLM that recites fixed turns, so that a test decides every token."""

from conftest import options
from http_server import JsonServer
from tokenizers import Tokenizer


class Reciter(JsonServer):
    """`choose` maps a prompt's text and the request's number to a turn, with its stop token."""

    def __init__(self, model, choose):
        super().__init__()
        self.model = model
        self.choose = choose
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.prompts = []

    def answer(self, path, body):
        if path.endswith("/models"):
            return 200, {"data": [{"id": "base", "root": str(self.model), "max_model_len": 4096}]}

        prompt = self.tokenizer.decode(body["prompt"], skip_special_tokens=False)
        with self.logging:
            turn = self.choose(prompt, len(self.prompts))
            self.prompts.append(prompt)

        turn_ids = self.tokenizer.encode(turn, add_special_tokens=False).ids
        ids = turn_ids[: body["max_tokens"]]
        stops = [index for index, token in enumerate(ids) if token in body["stop_token_ids"]]
        ids = ids[: stops[0] + 1] if stops else ids

        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-0.5] * len(ids)}}
        return 200, {"choices": [choice | {"finish_reason": "stop" if stops else "length"}]}

    def evaluation(self, *more):
        """The arguments that evaluate the base model through this server."""
        settings = options(servers={"api": "vllm", "urls": self.url}, eval={"sampler": "servers"})
        return ["eval", "run.toml", "--checkpoint=base", *settings, *more]
