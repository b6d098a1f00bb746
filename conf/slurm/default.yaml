partition: null
account: null
time: null
setup: []
extra: []
