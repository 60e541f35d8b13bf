ptf ~
BEGIN OPTIONS
  BOUNDNAMES
  OBS6 FILEIN river.obs
END OPTIONS
BEGIN DIMENSIONS
  MAXBOUND 10
END DIMENSIONS
BEGIN PERIOD 1
  1  1 10 30.0 ~riverbed      ~ 20.0 river
  1  2 10 30.0 ~riverbed      ~ 20.0 river
  1  3 10 30.0 ~riverbed      ~ 20.0 river
  1  4 10 30.0 ~riverbed      ~ 20.0 river
  1  5 10 30.0 ~riverbed      ~ 20.0 river
  1  6 10 30.0 ~riverbed      ~ 20.0 river
  1  7 10 30.0 ~riverbed      ~ 20.0 river
  1  8 10 30.0 ~riverbed      ~ 20.0 river
  1  9 10 30.0 ~riverbed      ~ 20.0 river
  1 10 10 30.0 ~riverbed      ~ 20.0 river
END PERIOD
