"""An automaton's tables followed with NumPy, which compiles nothing, and the host's grammar beside it."""

import jax
import numpy as np

from jax_sampling import Automaton
from jax_sampling.automata.grammar_tables import FINISHED
from jax_sampling.controllers import GrammarLimits
from jax_sampling.controllers.grammars.matcher import Matcher
from tests.controllers.loop import EOS, TEXT, unpack


class OnHost:
    """One grammar with no thinking budget. `test_device.py` holds the device's methods to this."""

    def __init__(self, grammar, tokenizer=TEXT, eos=EOS, **options):
        self.grammar, self.tokenizer, self.eos = grammar, tokenizer, eos
        self.automaton = Automaton.compile([grammar], tokenizer, eos_token_ids=[eos], **options)
        self._tables = tables = jax.device_get(self.automaton._tables)
        self._targets = tables.transitions.reshape(len(tables.states.mask), -1)[:, tables.byte_classes[0]]
        self.start = int(tables.grammars.start[0])
        self._may_end = np.array([unpack(mask, eos + 1)[eos] for mask in tables.masks])[tables.states.mask]

    def allowed(self, state):
        return unpack(self._tables.masks[self._tables.states.mask[state]], len(self.tokenizer.token_bytes))

    def after(self, state, data):
        for byte in data:
            state = self._targets[state, byte]
        return state

    def accepts(self, text):
        return bool(self._may_end[self.after(self.start, text.encode())])

    def walks(self, count, seed=0):
        """Whole outputs. Each step goes to a random next state, and at last to the nearest end."""
        rng, pieces, distances = np.random.default_rng(seed), self.tokenizer.token_bytes, self._distances()
        moves = {}
        for _ in range(count):
            state, token_ids, patience = self.start, [], rng.integers(120)
            while state != FINISHED:
                if state not in moves:
                    moves[state] = {}
                    for i in np.flatnonzero(self.allowed(state)).tolist():
                        target = FINISHED if i == self.eos else self.after(state, pieces[i])
                        moves[state].setdefault(target, []).append(i)
                targets = list(moves[state])
                if len(token_ids) > patience:
                    targets = [min(targets, key=distances.__getitem__)]
                options = moves[state][state := targets[rng.integers(len(targets))]]
                token_ids.append(options[rng.integers(len(options))])
            yield token_ids[:-1]

    def _distances(self):
        distances = np.where(self._may_end, 1, 10**6)
        distances[FINISHED] = 0
        targets = np.unique(self._targets, axis=1)
        while ((nearer := np.minimum(distances, distances[targets].min(axis=1) + 1)) != distances).any():
            distances = nearer
        return distances

    def compare(self, token_ids, *, exactly=True):
        """Checks each mask on the way against the host's, and that the host may end there. Returns the text.

        Where bytes are forced the host allows just their usual spelling, so it is asked token by token.
        """
        pieces, state = self.tokenizer.token_bytes, self.start
        host = Matcher(self.tokenizer, self.grammar._source(), GrammarLimits(), frozenset([self.eos]))
        for position, token_id in enumerate([*token_ids, self.eos]):
            bitmask, _, may_end = host.options()
            theirs, ours = unpack(bitmask, len(pieces)), self.allowed(state)
            theirs[self.eos] = may_end
            for i in np.flatnonzero(ours & ~theirs).tolist():
                theirs[i] = i != self.eos and host._ask(lambda at, i=i: at.validate_tokens([i]))
            wrong = np.flatnonzero(ours != theirs if exactly else ours & ~theirs)
            text = b"".join(pieces[i] for i in token_ids[:position])
            assert not len(wrong), (text, [(pieces[i], bool(ours[i])) for i in wrong[:8]])
            assert ours[token_id]
            host.consume([token_id])
            state = self.after(state, pieces[token_id])
        return text.decode()
