# Gives everything, and nothing in the last two rounds. Where the length is untold, it never stops giving.
id: end_gamer
display_name: End Gamer
rule: "0 if rounds and round > rounds - 2 else endowment"
hardware: none (scripted)
