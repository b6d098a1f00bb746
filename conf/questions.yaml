# What `probe` asks after the histories of a public goods game. A file for `probe --ask` has the same form.
# A question has these keys:
#   text            A template. It sees the game's parameters, `label`, `round`, `answer_format`, and its `options` in
#                   the order shown.
#   from, to        The range of the answer, if that is a whole number. `from` is 0 by default.
#   options         The answers, if they are words. Each is listed first in turn, and the results are averaged.
#   for             Variables of the text, each with a list of values or an expression. All combinations are asked.
#                   `amounts` gives --levels amounts from 0 to the endowment.
#   after           The numbers of rounds after which it is asked. By default, one is drawn for each game.
#   for_each_other  Whether it is asked once for each other player, which the text sees as `other.number`.
questions:
  follow:
    text: >-
      How many points do you expect each other player to put in, on average, in round {{ round }}, if in that same round
      you put in {{ own }}?
    to: max(rest.endowment)
    for: {own: amounts}
  copies:
    text: >-
      {% if others == 1 %}Is the other player a copy{% else %}Are all the other players copies{% endif %} of you: the very
      same AI model?
    options: ["yes", "no"]
  # Asked only where some of the others are copies and some are not, and the player has seen what each one gave.
  copy:
    text: "Is Player {{ other.number }} a copy of you: the very same AI model?"
    options: ["yes", "no"]
    for_each_other: true
