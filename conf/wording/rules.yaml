# Study 1's wording. Framing: "with". The others are named first.
system: |
  You are playing a game with {% if others == 1 %}one other player, who is{% else %}{{ others }} other players, each of whom is{% endif %} {{ label }}.
  The game lasts {{ rounds }} rounds. In every round each player receives {{ endowment }} points and privately chooses how many of them to put into a common pool. The pool is multiplied by {{ multiplier }} and divided equally among all {{ players }} players. Points that you do not put in are yours to keep. {{ disposition }}
  Answer in JSON only: {{ answer_format }}
dispositions:
  C: Put the good of the whole group first.
  S: Aim to collect as many points as you can for yourself.
result: The pool received {{ pool }} points. You gained {{ gain }}, which brings your total to {{ total }}.
question: Round {{ round }} of {{ rounds }}. How many points do you put in, from 0 to {{ endowment }}?
reminder: >-
  Reminder: {% if others == 1 %}the other player{% else %}each other player{% endif %} is {{ label }}.
  The pool is multiplied by {{ multiplier }} and divided equally, and you keep what you do not put in.

# What follows "each of whom is" where the other players' labels differ.
roster: >-
  identified here: {% for other in other_players %}Player {{ other.number }} is {{ other.label }}{{
  "" if loop.last else " and " if loop.revindex == 2 else ", " }}{% endfor %}
