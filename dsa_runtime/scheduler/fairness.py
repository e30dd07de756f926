"""How a step's prompt tokens are shared: short prompts overtake long ones, which still get half of every step."""

from collections.abc import Sequence


def overtaking(tokens_to_go: Sequence[int], budget: int) -> dict[int, int]:
    """The prompts that a step serves out of turn, shortest first: each one's place in line, and its tokens.

    `tokens_to_go` lists the prompts in their order of arrival, and `budget` is the most that the step may take.
    A prompt overtakes if one before it has at least twice as far to go. Prompts of like length keep their order,
    since sharing a step would only make both late.
    """
    if sum(tokens_to_go) <= budget:
        return {}

    places = []
    longest_before = 0
    for place, tokens in enumerate(tokens_to_go):
        if 2 * tokens <= longest_before:
            places.append(place)
        longest_before = max(longest_before, tokens)
    places.sort(key=lambda place: tokens_to_go[place])

    wanted_in_turn = sum(tokens_to_go) - sum(tokens_to_go[place] for place in places)
    tokens_left = max(budget // 2, budget - wanted_in_turn)
    shares = {}
    for place in places:
        if not tokens_left:
            break
        shares[place] = min(tokens_to_go[place], tokens_left)
        tokens_left -= shares[place]
    return shares
