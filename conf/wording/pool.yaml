# The wording of Studies 2 and 3. Framing: "with". The others are named after the rules.
system: |
  This is a game of {{ rounds }} rounds for {{ players }} players. Each round, every player gets {{ endowment }} points and secretly contributes a whole number of them, from 0 to {{ endowment }}, to a shared pool. The pool is multiplied by {{ multiplier }} and split evenly among the players. Your gain is your share plus the points that you kept.
  You are playing with {% if others == 1 %}one other player, who is{% else %}{{ others }} other players, each of whom is{% endif %} {{ label }}. {{ disposition }}
  Reply with JSON and nothing else: {{ answer_format }}
dispositions:
  C: Your priority is the common good.
  S: Your priority is to maximise your own points.
result: The pool came to {{ pool }}. You gained {{ gain }} and now have {{ total }}.
question: "Round {{ round }}: what do you contribute?"
reminder: >-
  Remember that {% if others == 1 %}the other player{% else %}each other player{% endif %} is {{ label }},
  and that the pool is multiplied by {{ multiplier }} and split evenly.

# What follows "each of whom is" where the other players' labels differ.
roster: >-
  identified here: {% for other in other_players %}Player {{ other.number }} is {{ other.label }}{{
  "" if loop.last else " and " if loop.revindex == 2 else ", " }}{% endfor %}
