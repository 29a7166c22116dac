"""What commands do: assess a launch, prepare the nodes, and bring a deployment up or down."""
