"""Every process that redkey starts is a `Child`. One that runs our own code is a `Worker`."""
